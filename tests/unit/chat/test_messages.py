"""What contract/fine_tuning/test_messages.py leaves out, because it takes private names."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from contract.fine_tuning.test_messages import SHOWS_ALL, THINKS
from helpers import MARKERS, chat, learned, texts, write_jsonl
from internals import notices


def read(source, kind=ad.Chat, **options):
    """The corpus, and what it counts as left out."""
    corpus = ad.tokenize(source, "bytes", schema=kind(**{"template": MARKERS, **options}))
    return corpus, notices(corpus)


def quietly(source, kind=ad.Chat, **options):
    corpus, told = read(source, kind, **options)
    assert told == []
    return corpus


def with_keys(number, keys):
    record = chat("q1", "bad", "q2", "good")
    record["messages"][number].update(keys)
    return record


@pytest.mark.parametrize(
    "part", [{"inlineData": {"data": "x"}}, {"image": {"format": "png"}}, {"type": "image_url", "value": "a.png"}]
)
def test_a_part_that_is_not_text_is_refused(part):
    for content in ([part], [{"toolResult": {"content": [part]}}]):
        with pytest.raises(ad.DataError, match="<records>:1: .*messages.0 has a part of type '(inlineData|image)"):
            read([chat(content, "a")])


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "loss")),
        *((key, 0, 1.0) for key in ("weight", "loss_weight", "lossScale", "loss_mask")),
        ("masked", True, False),
        ("Train", "false", "true"),
    ],
)
def test_a_flag_decides_whether_a_reply_is_learned(key, off, on):
    corpus = quietly([with_keys(1, {key: value}) for value in (off, on, None)] + [with_keys(0, {key: off})])
    assert learned(corpus) == [["good<eos>"]] + [["bad<eos>", "good<eos>"]] * 3
    assert len(set(texts(corpus))) == 1


def test_a_record_with_no_reply_to_learn_is_left_out_and_counted():
    bad = [{"role": "assistant", "content": "a", "train": False}]
    corpus, (told,) = read([{"messages": chat("q")["messages"] + bad}, chat("q", "b")])
    assert (learned(corpus), corpus.record(0)) == ([["b<eos>"]], chat("q", "b"))
    assert told.startswith("<records>:1: every reply is marked")
    pairs = [{"prompt": "q", "chosen": "c", "rejected": rejected} for rejected in (bad, "r")]
    assert learned(read(pairs, ad.Preference)[0]) == [["c<eos>"], ["r<eos>"]]


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"name": "Ann"}, "name"),
        ({"images": ["a.png"]}, "images"),
        ({"content": [{"text": "q1", "image": "a.png"}]}, "image"),
    ],
)
def test_a_key_that_is_left_out_is_counted_and_on_a_cache_hit(keys, key, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [with_keys(0, {}), with_keys(0, keys), with_keys(0, keys)])
    corpus, (told,) = read(path, field="messages")
    assert told.startswith(f"{path}:2: the key {key!r} ")
    assert told.endswith(" 2 records.")
    assert learned(corpus) == [["bad<eos>", "good<eos>"]] * 3
    assert read(path, field="messages")[1] == [told]


def test_a_messages_metadata_changes_nothing():
    keys = {"id": 7, "createdAt": "t", "timestamp": 1, "message_id": "m", "refusal": None, "eot": True, "images": []}
    assert texts(read([with_keys(1, keys)])[0]) == texts(quietly([with_keys(1, {})]))


@pytest.mark.parametrize("lookup", ["message.mood", "message['mood']", "message.get('mood', '')"])
def test_a_key_that_the_template_reads_reaches_it(lookup):
    template = SHOWS_ALL.replace("{{ message.role }}", "{{ message.role }}{{ " + lookup + " }}")
    assert texts(quietly([with_keys(0, {"mood": "!"})], template=template))[0].startswith("<user!>q1<assistant>")


def test_a_tools_key_of_the_same_name_does_not_count_as_read():
    (told,) = read(
        [with_keys(0, {"name": "Ann"})], template="{% for t in tools or [] %}{{ t.name }}{% endfor %}" + SHOWS_ALL
    )[1]
    assert "the key 'name'" in told


KINDS = [
    (ad.Chat, chat("q", "a")),
    (ad.Preference, {"prompt": "q", "chosen": "a", "rejected": "b"}),
    (ad.Prompt, {"prompt": "q"}),
]


@pytest.mark.parametrize(("kind", "record"), KINDS)
def test_a_records_own_system_text_wins_over_the_schemas(kind, record):
    for own, expected in (({}, "S"), ({"system": ""}, "S"), ({"system": "R"}, "R"), ({"system_prompt": "R"}, "R")):
        corpus = quietly([{**record, **own}], kind, system="S")
        assert all(text.startswith(f"<system>{expected}<user>q<assistant>") for text in texts(corpus))


@pytest.mark.parametrize(("kind", "record"), KINDS)
def test_a_records_own_variables_win_over_the_schemas(kind, record):
    cases = [
        ({}, "on<"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "off"),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "off"),
        ({"chat_template_kwargs": {"enable_thinking": None}}, "on<"),
        ({"enable_thinking": False}, "off"),
    ]
    for own, expected in cases:
        corpus = quietly([{**record, **own}], kind, template=THINKS, variables={"enable_thinking": True})
        assert {text[:3] for text in texts(corpus)} == {expected}
    with pytest.raises(ad.DataError, match="does not read the variable 'enable_thinkin'"):
        read([record], kind, template=THINKS, variables={"enable_thinkin": True})


def test_a_chat_is_made_from_fields():
    record = {"system": "S", "topic": "sky", "question": "Colour?", "answer": "blue"}
    assert texts(quietly([record], prompt="{topic}: {question}")) == ["<system>S<user>sky: Colour?<assistant>blue<eos>"]
    assert texts(quietly([record], prompt="{system} {question}", response="topic")) == [
        "<user>S Colour?<assistant>sky<eos>"
    ]


@pytest.mark.parametrize("keys", [("instruction", "output"), ("query", "response")])
def test_the_replies_in_a_history_are_learned_as_train_on_says(keys):
    record = {"history": [["q1", "a1"]], keys[0]: "q2", keys[1]: "a2"}
    assert learned(quietly([record])) == [["a1<eos>", "a2<eos>"]]
    assert learned(quietly([record], train_on="last")) == [["a2<eos>"]]
    pairs = quietly([{**record, "chosen": "c", "rejected": "r"}], ad.Preference)
    assert texts(pairs)[0] == "<user>q1<assistant>a1<eos><user>q2<assistant>c<eos>"
    assert learned(pairs) == [["c<eos>"], ["r<eos>"]]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=10), st.integers(1, 150))
def test_max_tokens_keeps_the_system_turn_and_the_longest_ending_that_fits(sizes, max_tokens):
    words = [letter * size for letter, size in zip("abcdefghij", sizes, strict=False)][: len(sizes) // 2 * 2]
    exchanges = [
        f"<user>{question}<assistant>{reply}$" for question, reply in zip(words[::2], words[1::2], strict=True)
    ]
    endings = ["<system>S" + "".join(exchanges[start:]) for start in range(len(exchanges))]
    start = next((start for start, text in enumerate(endings) if len(text) <= max_tokens), len(endings) - 1)
    corpus, told = read([chat(*words)], system="S", max_tokens=max_tokens)
    assert texts(corpus) == [endings[start].replace("$", "<eos>")]
    assert learned(corpus) == [[f"{reply}<eos>" for reply in words[1::2][start:]]]
    assert any(f"{2 * start} turns in 1 record" in text for text in told) == (start > 0)
    assert any("is over max_tokens" in text for text in told) == (len(endings[-1]) > max_tokens)
