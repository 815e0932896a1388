"""The data that every process of the distributed tests builds for itself."""

import numpy as np

import agnostic_data as ad


def batches(batch_size=8, **options):
    random = np.random.default_rng(0)
    documents = [random.integers(3, 60, random.integers(1, 12)) for _ in range(130)]
    corpus = ad.Corpus.from_tokens(documents[:65], conditions=documents[65:], eos=2)
    rows = ad.mix(
        {"packed": ad.pack(corpus, 16, overflow="truncate"), "padded": ad.pad(corpus, 16, overflow="truncate")},
        {"packed": 2, "padded": 1},
        num_rows=43,
    )
    return ad.Batches(rows, batch_size, epochs=2, **options)


def gradients(loader, wrap=lambda model: model, world_size=1):
    """For each step of the first epoch. In the last, a second rank has nothing but filler."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(60, 4), torch.nn.Linear(4, 60))
    wrapped, found = wrap(model), []
    for batch, _ in zip(loader, range(6), strict=False):
        model.zero_grad()
        losses = torch.nn.functional.cross_entropy(wrapped(batch["input_ids"]).mT, batch["targets"], reduction="none")
        ((losses * batch["loss_weights"]).sum() * world_size / loader.num_targets()).backward()
        found.append(model[1].weight.grad.tolist())
    return found
