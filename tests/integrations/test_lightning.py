"""Lightning's validation, predict, overfit_batches and tensor parallelism."""

import json
import sys

import lightning
import pytest
import torch

import agnostic_data as ad
from agnostic_torch import dataloader
from helpers import ROOT, numbered_rows, numbers, run, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::agnostic_data.DataWarning")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.trained += numbers([batch])
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += numbers([batch])

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", enable_checkpointing="callbacks" in options, **quiet, **options)


@pytest.mark.parametrize(("workers", "in_hook"), [(0, False), (1, False), (0, True)])
def test_predict_gives_each_row_once(workers, in_hook):
    def loader():
        return dataloader(ad.Batches(numbered_rows(10), 4, shuffle=False), num_workers=workers)

    module = Module()
    module.predict_dataloader = loader
    found = trainer().predict(module, None if in_hook else loader())
    assert [batch["input_ids"][:, 0].tolist() for batch in found] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]


def test_predict_starts_at_the_start_and_leaves_the_loader_where_it_was():
    batches = ad.Batches(numbered_rows(10), 4)
    loader = dataloader(batches)
    loader.load_state_dict(batches.state_at(1))
    assert numbers(trainer().predict(Module(), loader)) == numbers(batches)
    assert loader.state_dict() == batches.state_at(1)


def test_predict_describes_only_the_real_rows_to_flash_attention():
    rows = ad.pack(ad.Corpus.from_tokens([[1, 2, 3, 4]] * 3), 4)
    last = trainer().predict(Module(), dataloader(ad.Batches(rows, 2, format="transformers")))[-1]
    assert (last["input_ids"].tolist(), last["cu_seq_lens_q"].tolist()) == ([[1, 2, 3, 4]], [0, 4])


def test_predict_refuses_micro_batches_that_need_filler():
    with pytest.raises(ad.DataError, match="Leave accumulate= out"):
        trainer().predict(Module(), dataloader(ad.Batches(numbered_rows(5), 4, accumulate=2)))


@pytest.mark.parametrize(("epochs", "count", "stop"), [(1, 2, 3), (1, 2, 2), (1, 3, 3), (None, 2, 3)])
def test_overfitting_repeats_the_first_batches_even_when_resumed(tmp_path, epochs, count, stop):
    batches = ad.Batches(numbered_rows(12), 4, epochs=epochs)

    def train(checkpoint):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1
        )
        module = Module()
        trainer(max_epochs=3, overfit_batches=count, callbacks=saving).fit(
            module, dataloader(batches), dataloader(batches), ckpt_path=checkpoint
        )
        return module

    unbroken, expected = train(None), numbers(batches[step] for step in range(count)) * 3
    assert unbroken.trained == unbroken.validated == expected
    assert train(tmp_path / f"step={stop}.ckpt").trained == expected[stop:]


def streamed(folder, size=2, **options):
    path = write_jsonl(folder / "rows.jsonl", [{"input_ids": [number, 0]} for number in range(1, 11)])
    return dataloader(ad.Batches(ad.pad(ad.stream(path, "bytes"), 4), size, **options))


def one_batch():
    return dataloader(ad.Batches(numbered_rows(1), 1))


def test_an_epoch_of_a_stream_ends_as_that_of_a_corpus_does(tmp_path):
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    for loader in (streamed(tmp_path), dataloader(ad.Batches(numbered_rows(10), 2))):
        module, fitting = Scheduled(), trainer(max_epochs=2, accumulate_grad_batches=2)
        fitting.fit(module, loader, one_batch())
        assert (len(module.trained), len(module.validated), fitting.global_step) == (10, 2, 6)
        assert module.weight.item() == 1 - 2.5 - 1.25  # Five batches of half a gradient each, at the rates 1 and 0.5.


@pytest.mark.parametrize(
    ("epochs", "name", "share"),
    [(1, "val_check_interval", 0.5), (None, "val_check_interval", 1.0), (1, "limit_train_batches", 0.5)],
)
def test_a_share_of_an_epoch_of_unknown_length_is_refused(tmp_path, epochs, name, share):
    module = Module()
    with pytest.raises(ad.DataError, match=f"{name} is {share}.*Set it to a number of batches"):
        trainer(max_steps=4, **{name: share}).fit(module, streamed(tmp_path, epochs=epochs), one_batch())
    trainer(max_steps=4, **{name: 2}).fit(module, streamed(tmp_path, epochs=epochs), one_batch())
    assert (len(module.trained), len(module.validated)) == (4, 2)


@pytest.mark.parametrize(("stop", "size"), [(2, 2), (2, 1), (4, 6), (6, 1), (6, 4)])
def test_a_resumed_epoch_has_its_rows_and_its_validation_even_if_the_loader_is_set_up_early(tmp_path, stop, size):
    class Planning(Module):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    rows, module = numbered_rows(12), Planning()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1)
    trainer(max_epochs=1, callbacks=saving).fit(Module(), dataloader(ad.Batches(rows, 2)))
    loader = dataloader(ad.Batches(rows, size))
    trainer(max_epochs=2).fit(module, loader, one_batch(), ckpt_path=tmp_path / f"step={stop}.ckpt")
    expected = [number for step in numbers(ad.Batches(rows, 2, epochs=2))[stop:] for number in step]
    assert [number for step in module.trained for number in step] == expected
    assert len(module.validated) == (1 if stop == 6 else 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_a_checkpoint_from_the_end_of_an_epoch_resumes_with_the_next(tmp_path, stream, at_epoch_end):
    def loader(size):
        return streamed(tmp_path, size) if stream else dataloader(ad.Batches(numbered_rows(10), size))

    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "end", save_on_train_epoch_end=at_epoch_end)
    trainer(max_epochs=1, callbacks=saving).fit(Module(), loader(2), one_batch())
    for size in (1, 2, 4):
        module, unbroken = Module(), loader(size)
        trainer(max_epochs=3).fit(module, loader(size), one_batch(), ckpt_path=tmp_path / "end.ckpt")
        unbroken.set_epoch(1)
        assert module.trained == numbers(unbroken) + numbers(unbroken)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    # torchrun's own TCP store would listen on every interface, so the ranks meet through files.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/meeting", "--rdzv-id=a"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    run([*command, ROOT / "tests" / "workers" / "lightning_ranks.py", folder], env=environment)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("key", ["peers fit", "peers fit without a sampler", "fabric", "fabric with a group"])
def test_tensor_parallel_peers_get_the_same_rows(ranks, key):
    assert ranks[0][key] == ranks[1][key] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_a_loader_that_fabric_never_saw_is_refused_among_peers(ranks):
    assert all("group=fabric.strategy.device_mesh" in rank["refusal"] for rank in ranks)


def test_a_rank_that_the_user_gave_is_kept(ranks):
    assert ranks[0]["given rank"] == ranks[1]["given rank"] == [[3, 4], [7, 8], [0, 0]]


def test_two_ranks_predict_each_row_once(ranks):
    assert [rank["predict"] for rank in ranks] == [[[1, 2], [5, 6], [9]], [[3, 4], [7, 8]]]
    assert ranks[0]["peers predict"] == ranks[1]["peers predict"] == [[1, 2, 3, 4], [5, 6, 7, 8], [9]]


def test_two_ranks_overfit_their_own_rows(ranks):
    assert [rank["overfit"] for rank in ranks] == [[[1, 2]] * 2, [[3, 4]] * 2]
