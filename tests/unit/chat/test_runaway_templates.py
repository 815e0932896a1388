"""What contract/fine_tuning/test_runaway_templates.py leaves out, because it takes private names."""

import tracemalloc

import pytest

import agnostic_data as ad
from agnostic_data.chat.messages import Conversation
from agnostic_data.chat.template import ChatTemplate
from contract.fine_tuning.test_runaway_templates import PLAIN
from helpers import chat


def repeated(step, first="'ab'"):
    loop = "{% set ns = namespace(x=FIRST) %}{% for i in range(60) %}STEP{% endfor %}"
    return loop.replace("FIRST", first).replace("STEP", step)


HUGE = [
    "'a' * 10**10",
    "10**10 * [1]",
    "9 ** (9 ** 9)",
    "'a' | center(10**10)",
    "'a'.ljust(10**10)",
    "'a'.encode().zfill(10**10)",
    "('a\n' * 10**5) | indent(10**5)",
    "'%9999999999s' | format('a')",
    "'%*s' % (10**10, 'a')",
    "'{:9999999999}'.format('a')",
    "'{:{}}'.format('a', 10**10)",
    "range(99999) | join('a' * 10**5)",
    "('a' * 10**5).join(range(9999) | map('string'))",
    "('a' * 10**5) | replace('a', 'b' * 10**5)",
    "('a' * 10**5).replace('', 'b' * 10**5)",
    "range(9999) | map('center', 10**6) | list",
    "[[1]] | tojson(indent=10**10)",
    "[1] | batch(10**10, 0) | list",
]
RUNAWAYS = [
    *(f"{{{{ {expression} }}}}" for expression in HUGE),
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(9999) %}{{ 'a' * 9999 }}{% endfor %}",
    "{% for a in range(99999) %}" + "a" * 200 + "{% endfor %}",
    "{% set x = 'ab' %}" + "{% set x = x + x %}" * 60,
    repeated("{% set ns.x = ns.x ~ ns.x %}"),
    repeated("{% set ns.x = ns.x + ns.x %}", "[1]"),
    repeated("{% set ns.x = [ns.x, ns.x] %}", "'a' * 9999"),
    repeated("{% set ns.x = dict(a=ns.x, b=ns.x) %}", "'a' * 9999"),
    repeated("{% set ns.x = ns.x * ns.x %}", "3"),
    repeated("{% set ns.x = ns.x | tojson %}"),
    repeated("{% set y %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = y %}"),
]


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source[-70:])
def test_a_runaway_template_is_refused_in_little_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(ad.DataError, match="over its budget"):
            ChatTemplate(source + PLAIN, {})
        assert tracemalloc.get_traced_memory()[1] < 150 << 20
    finally:
        tracemalloc.stop()


def test_the_budget_grows_with_the_chat():
    scanning = "{% for m in messages %}{% for other in messages %}{% endfor %}{{ m.content }}{% endfor %}"
    gathering = "{% set ns = namespace(x='') %}{% for m in messages %}{% set ns.x = ns.x ~ m.content %}{% endfor %}"
    for source, contents in [(scanning, ["a"] * 2000), (gathering + "{{ ns.x }}", ["a" * 10**6] * 10)]:
        assert ChatTemplate(source, {}).render(Conversation(chat(*contents)["messages"], None)) == "".join(contents)
