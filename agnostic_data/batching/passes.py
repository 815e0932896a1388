"""Progress for loaders that are iterated again and again, as PyTorch's are."""

from collections.abc import Iterable

from agnostic_data.batching.order import Order
from agnostic_data.batching.progress import Progress
from agnostic_data.batching.schedule import Cursor, Schedule

ENDLESS = 2**31 - 1  # Lightning skips a batch at each resume if a loader has no length.


class Passes(Progress):
    """Pass p takes the `epochs` epochs from ``p * epochs`` on. Endless batches have a single pass."""

    def __init__(self, order: Order, schedule: Schedule, epochs: int | None) -> None:
        super().__init__(order, schedule)
        self._epochs = epochs

    def _pass_of(self, step: int) -> int:
        return self.schedule.span(step).epoch // self._epochs if self._epochs else 0

    def __len__(self) -> int:
        """The steps of the whole current pass, even after a resume."""
        if self._epochs is None:
            return ENDLESS
        first = self._pass_of(self.step) * self._epochs
        return self._unbroken.first_step(first + self._epochs) - self._unbroken.first_step(first)

    def go_to(self, number: int) -> None:
        if self._epochs is not None and number != self._pass_of(self.step):
            self.seek(Cursor(number * self._epochs))

    def begin(self) -> Iterable[int]:
        """The steps of the current pass. One that was left unfinished starts again, from a loaded state if any."""
        if self._epochs is None:
            return self.steps(None)
        number, (sought_step, sought) = self._pass_of(self.step), self._sought
        if self.has_moved:
            same_pass = self._pass_of(sought_step) == number
            self.seek(sought if same_pass else Cursor(number * self._epochs))
        return self.steps((number + 1) * self._epochs)
