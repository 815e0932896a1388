"""How Trainer resumes: by the loader's state, which goes into each checkpoint's trainer_state.json.

Left alone, Trainer works out its epoch and its place from the number of updates. That is wrong at another batch size,
notices no change of data, and would tokenize a stream from its start. So its skipping is turned off, and its epochs are
planned from the loader's position. Only a Trainer imports this module.
"""

import collections
import copy
import functools
import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from agnostic_data import DataError
from agnostic_torch.loader import ENDLESS, Loader

_START_ANEW = "To keep the checkpoint's weights but not its position, set ignore_data_skip=True in Trainer's arguments."


class TrainingLoader(Loader):
    """Each of Trainer's epochs is one pass. If its length is unknown, all the passes together are one epoch."""

    ignores_checkpoint = False  # The user's `ignore_data_skip`.
    num_epochs = 0  # How many the whole run has.
    _offset = 0  # The number of a pass, less Trainer's number for that epoch.
    _steps: range | None = None  # The steps that the current epoch had left when it began.

    def __len__(self) -> int:
        return super().__len__() if self._steps is None else len(self._steps)

    def __iter__(self) -> Generator[Any]:  # type: ignore[override]
        yield from super().__iter__()
        while self.dataset.run.pass_length is None:
            yield from super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Go to the pass that Trainer means, or stay in it.

        Args:
            epoch: Trainer's number for the epoch.
        """
        run = self.dataset.run
        if run.pass_length is not None:
            super().set_epoch(epoch + self._offset)
            self._steps = self._steps_left()

    def plan(self, args: Any, checkpoint: str | None) -> tuple[int, int]:
        """Go to the checkpoint's position. Return the epoch and the update at which Trainer's loop must stop.

        Args:
            args: Trainer's arguments.
            checkpoint: The folder to resume from, if any.
        """
        run, accumulation = self.dataset.run, args.gradient_accumulation_steps
        saved = TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json"))) if checkpoint else None
        num_done = saved.global_step if saved else 0
        per_epoch = math.ceil(len(self) / accumulation)
        trainers_epoch, num_behind = divmod(num_done, per_epoch)
        self.ignores_checkpoint = args.ignore_data_skip
        if self.ignores_checkpoint:
            self.set_epoch(trainers_epoch)
        elif saved and _KEY in saved.stateful_callbacks:
            try:
                self.load_state_dict(saved.stateful_callbacks[_KEY])
            except DataError as error:
                raise DataError(f"{checkpoint}: {error} {_START_ANEW}") from error
        elif saved and num_done:
            is_as_long = args.max_steps < 0 and saved.max_steps == math.ceil(args.num_train_epochs * per_epoch)
            epoch = trainers_epoch + num_behind * accumulation / len(self)
            if not (is_as_long or self.dataset.spec.streamed or math.isclose(saved.epoch, epoch, abs_tol=1e-4)):
                raise DataError(
                    f"{checkpoint} holds only its number of updates, and its epochs had another number of them. "
                    f"Restore the data, batch_size and accumulation for this one resume. {_START_ANEW}"
                )
            self._go_by_steps(trainers_epoch, num_behind * accumulation)
        if run.pass_length is None:
            self.num_epochs = 1
            return int(args.max_steps > num_done), args.max_steps

        first, later = run.pass_of(run.next_step), copy.copy(run)

        @functools.cache
        def num_updates(number: int) -> int:
            later.set_pass(number)  # Passes differ in length under a ramp or a skip.
            return max(math.ceil((later.pass_length or 0) / accumulation), 1)

        if not self.ignores_checkpoint:
            num_behind = num_updates(first) - math.ceil(len(self._steps_left()) / accumulation)
        if args.max_steps > 0:
            num_left = args.max_steps - num_done
            # Too many epochs do no harm, since the last update ends the run.
            shortest = min(map(num_updates, [*range(first, first + 100), first + args.max_steps]))
            self.num_epochs = first + math.ceil((num_behind + num_left) / shortest)
        else:
            self.num_epochs, last = math.ceil(args.num_train_epochs), int(args.num_train_epochs)
            in_last = math.ceil(args.num_train_epochs * num_updates(last)) - last * num_updates(last)
            num_left = sum(map(num_updates, range(first, last))) + in_last - num_behind if first <= last else 0
        self._offset = first - trainers_epoch
        return (self.num_epochs - self._offset, num_done + num_left) if num_left > 0 else (trainers_epoch, num_done)

    def epochs_done(self) -> float | None:
        """How many passes have been handed out, with the share of the current one. None if their length is unknown."""
        if self._steps is None:
            return None
        run = self.dataset.run
        number, num_left = run.pass_of(self._steps.start), self._steps.stop - run.next_step
        return number + (1 - num_left / (run.pass_length or ENDLESS) if num_left else 1.0)

    def _steps_left(self) -> range:
        steps = copy.copy(self.dataset.run).begin_pass()
        assert isinstance(steps, range)
        return steps

    def _go_by_steps(self, epoch: int, num_steps: int) -> None:
        """Count as Trainer does, for a checkpoint that holds no state."""
        if self.dataset.spec.streamed:
            raise DataError(f"This checkpoint holds no position in a stream, so it had other data. {_START_ANEW}")
        run = self.dataset.run
        run.set_pass(epoch)
        collections.deque(run.take_pass(lambda _: (None for _ in range(num_steps))), maxlen=0)  # This builds no batch.
        self.load_state_dict(run.get_state())


class StreamPosition(TrainerCallback):
    """Copies the loader's position to Trainer's state. Its name is the key in checkpoints, so it can't change.

    It holds nothing itself, since Trainer may replace a callback with a new one as it resumes.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        loader = objects["train_dataloader"]
        # Trainer has read this setting by now, and checkpoints should hold the user's own value.
        args.ignore_data_skip = loader.ignores_checkpoint
        state.num_train_epochs = loader.num_epochs
        if state.global_step == 0 or loader.ignores_checkpoint:
            state.stateful_callbacks[_KEY] = loader.state_dict()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """A callback may save at any of its events. This one lies just before the update is counted."""
        state.stateful_callbacks[_KEY] = objects["train_dataloader"].state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.epoch = objects["train_dataloader"].epochs_done() or state.epoch


_KEY = StreamPosition.__name__  # Trainer warns of a saved entry that is named after none of its callbacks.
