"""A template that would run on, or fill the memory, is refused."""

import pytest

import agnostic_data as ad
from helpers import chat, learned

PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tokenize(records, template, **options):
    return ad.tokenize(records, "bytes", schema=ad.Chat(template=template), **options)


def test_a_macro_that_calls_itself_twice_is_refused():
    source = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"
    with pytest.raises(ad.DataError, match="over its budget"):
        tokenize([chat("hi", "yo")], source + PLAIN)


def test_a_record_that_sets_a_template_off_is_named_or_skipped():
    source = "{% if messages[0].content == 'go' %}{{ 'a' * 10**10 }}{% endif %}" + PLAIN
    records = [chat("hi", "yo"), chat("go", "no")]
    with pytest.raises(ad.DataError, match=":2: the chat template goes over its budget"):
        tokenize(records, source)
    assert learned(tokenize(records, source, on_error="skip")) == learned(tokenize(records[:1], PLAIN))
