"""A mistake in a call gives its real cause."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import agnostic_data as ad
from helpers import write_jsonl

ODD = [None, True, 0, -1, 1.5, 2**70, "", "?", "a\0", b"a", [], [1], [None], {"a": 1}, object(), int, np.arange(2)]


@pytest.mark.parametrize("function", [ad.tokenize, ad.train_tokenizer, ad.open_corpus])
def test_an_odd_argument_works_or_is_a_data_error(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("a.jsonl"), [{"text": "to be"}])
    np.save("a.npy", [1, 2])
    names = inspect.signature(function).parameters
    sound = {"source": "a.jsonl", "tokenizer": "bytes", "vocab_size": 260, "path": "a.npy"}
    raw = []
    for name in names:
        for value in ODD:
            try:
                function(**{key: sound[key] for key in sound if key in names} | {name: value})
            except ad.DataError:
                pass
            except Exception as error:
                raw.append(f"{name}={value!r}: {error!r}")
    assert not raw, "\n".join(raw)


def test_an_error_of_the_users_generator_is_raised_as_it_is():
    failure = ConnectionResetError("the database went away")

    def records():
        yield {"text": "a"}
        raise failure

    with pytest.raises(ConnectionResetError) as raised:
        ad.tokenize(records(), "bytes")
    assert raised.value is failure
