"""Put into words what was found in a corpus that the user probably did not mean."""

from agnostic_data.api.corpus import Corpus
from agnostic_data.inspect.survey import Survey

# Shares below these are usual, and earn no warning.
_MANY_UNKNOWN = 0.01
_MANY_CUT = 0.05


def likely_mistakes(corpus: Corpus, found: Survey, vocab_size: int | None) -> list[str]:
    """One warning for each mistake, with its remedy. `vocab_size` is the model's, if it is known."""
    of_all = f"of {len(corpus):,} documents"
    mistakes = []
    if found.needs_own_eos and found.without_eos > len(corpus) / 2:
        has_eos = corpus.special.eos is not None
        remedy = "Pass eos=True, or fix the chat template." if has_eos else "Use a tokenizer that has one."
        mistakes.append(
            f"{found.without_eos:,} {of_all} have no EOS, so nothing teaches the model to write one. {remedy}"
        )
    if found.unknown_tokens > _MANY_UNKNOWN * corpus.num_tokens:
        share = found.unknown_tokens / corpus.num_tokens
        mistakes.append(f"{share:.1%} of the tokens are unknown. Use another tokenizer.")
    for length, count in found.cut_replies.items():
        if count > _MANY_CUT * len(corpus):
            mistakes.append(f"At length {length:,}, {count:,} {of_all} have their replies truncated. Raise length.")
    if vocab_size is not None and found.largest_id >= vocab_size:
        remedy = f"Give the model {found.largest_id + 1:,} or more."
        mistakes.append(f"The id {found.largest_id:,} is beyond a vocabulary of {vocab_size:,}. {remedy}")
    return mistakes
