"""Text that a tokenizer can't cut safely has a limit, which these tests lower."""

import base64
import gzip
import random

import pytest

import agnostic_data as ad
from agnostic_data.tokenizers import long_text
from helpers import MARKERS, chat, documents

LIMIT = 150_000
RUN = "a" * 8 * LIMIT


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(long_text, "LONGEST_PASSAGE", LIMIT)


@pytest.fixture
def tokenizer():
    return ad.train_tokenizer([{"text": "aaaaaaaa ACGT GATTACA 日本語 to be"}], 280)


def test_a_file_of_one_letter_is_refused_and_shorter_documents_work(tmp_path, tokenizer):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(f"to be {RUN}".encode()))
    with pytest.raises(ad.DataError, match="a.txt.gz:1: .*over 150,000 characters.*shorter documents.$"):
        ad.tokenize(path, tokenizer)
    assert len(ad.tokenize(path, "bytes")[0]) == len(RUN) + 6
    assert documents(ad.tokenize([{"text": RUN[:LIMIT]}], tokenizer)) == [tokenizer.encode(RUN[:LIMIT]).ids]


@pytest.mark.parametrize(
    ("record", "schema"),
    [
        (lambda text: {"text": text}, None),
        (lambda text: {"prompt": text, "completion": "b"}, None),
        (lambda text: chat("b", text), ad.Chat(template=MARKERS)),
    ],
)
def test_a_record_of_one_letter_is_named_or_skipped(tokenizer, record, schema):
    records = [record("to be"), record(RUN)]
    with pytest.raises(ad.DataError, match=":2: .*no place where the tokenizer can cut"):
        ad.tokenize(records, tokenizer, schema=schema)
    assert len(ad.tokenize(records, tokenizer, schema=schema, on_error="skip")) == 1


def test_real_text_without_spaces_has_cuts(tokenizer):
    draw = random.Random(0)
    texts = ["".join(draw.choices(letters, k=LIMIT + 50_000)) for letters in ("ACGT", "日本語の文")]
    texts.append(base64.b64encode(draw.randbytes(LIMIT)).decode())
    corpus = ad.tokenize([{"text": text} for text in texts], tokenizer)
    assert documents(corpus) == [encoding.ids for encoding in tokenizer.encode_batch(texts)]
