"""Pretrain a small transformer on packed documents with Keras, and check that each epoch got its own batches.

Set KERAS_BACKEND to jax or torch.
"""

import argparse
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import agnostic_data as ad


class Epochs(keras.utils.PyDataset):
    """Keras tells a data set nothing of the epoch that it is in, so `callback` does."""

    def __init__(self, batches: ad.Batches, num_epochs: int) -> None:
        super().__init__()
        self.batches, self.num_steps, self.epoch = batches, len(batches) // num_epochs, 0
        self.callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(self, "epoch", epoch))

    def __len__(self) -> int:
        return self.num_steps

    def __getitem__(self, step: int) -> Any:
        batch = self.batches[self.epoch * self.num_steps + step]
        return (batch["input_ids"], batch["positions"], batch["segment_ids"]), batch["targets"], batch["loss_weights"]


def transformer(vocab_size: int, length: int, width: int = 32) -> keras.Model:
    inputs = ids, positions, segments = tuple(keras.Input([length], dtype="int32") for _ in range(3))
    same_document = ops.equal(segments[:, :, None], segments[:, None, :])
    x = layers.Embedding(vocab_size, width)(ids) + layers.Embedding(length, width)(positions)
    x = x + layers.MultiHeadAttention(4, width // 4)(x, x, attention_mask=same_document, use_causal_mask=True)
    x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(vocab_size)(x))


class Checksum(keras.metrics.Sum):
    """The sum of the targets of the batch that the model trained on last."""

    def update_state(self, targets: Any, logits: Any, sample_weight: Any = None) -> None:
        self.total.assign(ops.sum(targets))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--initial-epoch", type=int, default=0)
    arguments = parser.parse_args()

    corpus = ad.tokenize(arguments.path, ad.train_tokenizer(arguments.path, vocab_size=1024))
    batches = ad.Batches(ad.pack(corpus, 128), batch_size=16, epochs=arguments.epochs)
    data = Epochs(batches, arguments.epochs)

    model = transformer(corpus.vocab_size, 128)
    # The default reduction would count padding in the divisor.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.AdamW(3e-3), loss, metrics=[Checksum(name="checksum")])
    seen = []
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(float(logs["checksum"])))
    history = model.fit(
        data,
        epochs=arguments.epochs,
        initial_epoch=arguments.initial_epoch,
        shuffle=False,  # Or Keras would reorder the steps.
        callbacks=[data.callback, record],
        verbose=2,
    )

    steps = range(arguments.initial_epoch * len(data), len(batches))
    np.testing.assert_array_equal(seen, [batches[step]["targets"].sum() for step in steps])
    print(f"The model trained on steps {steps[0]} to {steps[-1]}, in order.")
