"""The fast engine gives the reference's ids under patterns that ignore case."""

import sys

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from agnostic_data.tokenizers.fast_engine import FOLDS
from agnostic_data.tokenizers.loading import load_tokenizer

ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
REST = rf"{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
ADMITTED = [O200K, f"{ENDINGS}|{REST}", f"'(?i:[sdmt]|ll|ve|re)|{REST}", f"'(?i:ss|st|k|i|ff|fi|fl|ffi|ffl)|{REST}"]


def showing_cuts(pattern):
    """A tokenizer that merges any byte with one of a few ASCII characters, so its ids show where the pattern cuts."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [pair for one in "aAS1!'" for other in alphabet for pair in ((one, other), (other, one))]
    merges = list(dict.fromkeys(pairs))
    vocab = {text: at for at, text in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def test_the_table_has_every_character_that_folds_to_ascii():
    folding = {character for character in map(chr, range(128, sys.maxunicode + 1)) if character.casefold().isascii()}
    assert folding == FOLDS.keys() - {"İ", "ı"}


@pytest.mark.parametrize("pattern", ADMITTED)
def test_characters_that_fold_to_ascii_get_the_reference_ids_with_no_spot_check(pattern):
    reference = showing_cuts(pattern)
    texts = [form.replace("_", character) for character in FOLDS for form in ("'_'_'Sa", "a'_a", "'_a", "A'_A")]
    found = load_tokenizer(reference).engine.fast._encode(texts)
    assert [ids.tolist() for ids in found.split()] == [reference.encode(text).ids for text in texts]


@pytest.mark.parametrize("pattern", [r"(?i)[a-z]+|.", r"(?i:\p{Lu}+)|.", "(?i:é)|.", "(?i:[^s])|.", "(?i:s+)|."])
def test_a_pattern_that_ignores_case_in_another_way_is_left_to_the_reference(pattern):
    assert load_tokenizer(showing_cuts(pattern)).engine.fast is None


def test_the_engine_is_loaded_afresh_after_much_text_and_gives_the_same_ids(monkeypatch):
    reference = showing_cuts(O200K)
    tokenizer = load_tokenizer(reference, False)
    first = tokenizer.engine.fast._engine
    monkeypatch.setattr("agnostic_data.tokenizers.fast_engine._TOKENS_PER_LOAD", 10)
    assert tokenizer.encode(["A cat's hat"]).ids.tolist() == reference.encode("A cat's hat").ids
    assert tokenizer.engine.fast._engine not in (first, None)
