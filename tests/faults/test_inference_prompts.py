"""Each learned reply follows exactly the text that inference would give it, in as few documents as that allows."""

import collections
import functools
import random
import re

import pytest
import tokenizers

import agnostic_data as ad
from agnostic_data.chat.spans import ReplyFinder
from agnostic_data.chat.template import ChatTemplate
from agnostic_data.chat.turns import Planner
from agnostic_data.errors import RecordError
from benchmarks import templates
from helpers import SMOL, chat, hub, learned, texts, write_jsonl

TRL = {path.stem: path for path in templates.TEMPLATES}
UNTAGGED = [name for name, path in TRL.items() if not re.search(r"endgeneration", path.read_text(encoding="utf-8"))]
TOOLS = templates.RECORDS["tool call"]["tools"]


def tokenize(records, name, **options):
    return ad.tokenize(records, hub(SMOL), schema=ad.Chat(template=TRL[name], **options))


def trace(*steps, thinks=lambda: True):
    """A chat with a question for each of `steps`, which is answered after that many calls."""
    messages = [{"role": "system", "content": "Be brief."}]

    def reply(**fields):
        reasoning = {"reasoning_content": f"Thought {len(messages)}."} if thinks() else {}
        messages.append({"role": "assistant", **fields, **reasoning})

    for count in steps:
        messages.append({"role": "user", "content": f"Task {len(messages)}?"})
        for _ in range(count):
            call = f"call{len(messages):05}"
            reply(tool_calls=[{"id": call, "function": {"name": "weather", "arguments": {"city": f"Town {call}"}}}])
            messages.append({"role": "tool", "name": "weather", "tool_call_id": call, "content": f"Rain {call}"})
        reply(content=f"Answer {len(messages)}.")
    return {"messages": messages, **({"tools": TOOLS} if any(steps) else {})}


@functools.cache
def generated():
    draw = random.Random(0)
    ways = {(0, 0, 0): [lambda: False, lambda: True], (2, 0, 1): [lambda: False, lambda: draw.random() < 0.6]}
    records = [trace(*steps, thinks=way) for steps in ways for way in ways[steps]]
    del records[0]["messages"][0]  # Every template can express this one, which has no system turn.
    return [templates._READER.conversations(record, templates.Notices())[0] for record in records]


def prompts_of(name, conversations):
    """For each chat, the text before each reply, by the reply's number, or else the refusal."""
    source = TRL[name].read_text(encoding="utf-8")
    template = ChatTemplate(source, templates.SPECIAL)
    shown = source + "".join(templates._rendered(template, one) for one in conversations)
    finder = ReplyFinder(template, {*templates._TOKEN.findall(shown), "</s>"}, "</s>")
    planner = Planner(finder, source)
    for conversation in conversations:
        found = []
        try:
            for end, turns, exact in planner.documents(conversation, templates._replies(conversation)):
                render = finder.render_exactly if exact else finder.render
                text, spans = render(conversation._replace(messages=conversation.messages[:end]), turns)
                found += [(turn, text[:start]) for turn, (start, _) in zip(turns, spans, strict=True)]
        except RecordError as error:
            found = error
        yield conversation, found


def test_under_trls_templates_each_reply_is_learned_once_after_the_prompt_that_transformers_renders():
    counts = collections.Counter()
    for name in UNTAGGED:
        source = TRL[name].read_text(encoding="utf-8")
        for conversation, found in prompts_of(name, generated()):
            if isinstance(found, RecordError):
                assert conversation is not generated()[0], (name, found)
                continue
            assert sorted(turn for turn, _ in found) == templates._replies(conversation)
            for turn, prompt in found:
                earlier = conversation._replace(messages=conversation.messages[:turn])
                if (theirs := templates.by_transformers(source, earlier, cue=True)) is not None:
                    assert prompt == theirs, (name, turn)
                    counts[name] += 1
    assert len(counts) == len(UNTAGGED) > 50


def test_each_reply_follows_its_own_generation_prompt():
    corpus = tokenize([chat("q1", "a1", "q2", "a2")], "qwen3_5_nothink")
    assert learned(corpus) == [["a1<|im_end|>"], ["a2<|im_end|>"]]
    assert all(f"assistant\n<think>\n\n</think>\n\na{at}<|im_end|>" in text for at, text in enumerate(texts(corpus), 1))


def test_reasoning_in_every_turn_gives_a_document_for_each_question():
    corpus = tokenize([trace(1, 0, 2)], "qwen3")
    thoughts = [[int(re.match(r"<think>\nThought (\d+)", reply)[1]) for reply in one] for one in learned(corpus)]
    assert thoughts == [[2, 4], [6], [8, 10, 12]]
    assert len(tokenize([trace(1, 0, 2, thinks=lambda: False)], "qwen3")) == 1


def test_a_long_trace_costs_its_own_tokens_and_a_few_renders(monkeypatch):
    whole = tokenize([trace(30)], "qwen3", per_turn=False)
    assert tokenize([trace(30)], "qwen3").num_tokens <= 1.05 * whole.num_tokens
    sizes, render = [], ChatTemplate.render

    def counting(self, conversation, *args, **options):
        sizes.append(len(conversation.messages))
        return render(self, conversation, *args, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    assert len(learned(tokenize([trace(200)], "qwen3"))[0]) == 201
    assert 400 < sum(sizes) < 20 * 400


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "gemma4"])
def test_late_replies_of_a_long_trace_follow_their_prompts_too(name):
    conversation = templates._READER.conversations(trace(24, 1, thinks=lambda: name != "gemma4"), templates.Notices())[
        0
    ]
    [(_, found)] = prompts_of(name, [conversation])
    assert sorted(turn for turn, _ in found) == templates._replies(conversation)
    for turn, prompt in found:
        earlier = conversation._replace(messages=conversation.messages[:turn])
        assert prompt == templates.by_transformers(TRL[name].read_text(encoding="utf-8"), earlier, cue=True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("before", ["", "<think>\nHm.\n</think>\n\n"])
@pytest.mark.parametrize("answer", ["Write </think> to end it.", "Use **</think>** to close.", "It is:</think>."])
def test_an_answer_that_mentions_the_closing_tag_is_kept(name, before, answer):
    corpus = tokenize([chat("How?", before + answer, "Sure?", "Yes.")], name)
    replies = [reply for document in learned(corpus) for reply in document]
    assert answer in replies[0] and ("Hm." in replies[0]) == bool(before) and len(replies) == 2


def test_a_mention_of_the_closing_tag_is_text_where_the_tag_is_a_special_token():
    tokenizer = tokenizers.Tokenizer.from_str(ad.train_tokenizer([{"text": "hi yo"}], 259).to_str())
    tokenizer.add_special_tokens(["<|im_end|>", "<think>", "</think>"])
    schema = ad.Chat(template=TRL["qwen3"], allow_special=False)
    corpus = ad.tokenize([chat("How?", "Write </think> to end it.")], tokenizer, schema=schema)
    assert learned(corpus) == [["<think>\n\n</think>\n\nWrite </think> to end it.<|im_end|>"]]
    assert corpus[0].tolist().count(tokenizer.token_to_id("</think>")) == 1


def test_a_prompt_that_opens_the_reasoning_is_followed_by_it():
    record = chat("q1", "a1", "q2", "a2")
    record["messages"][1]["reasoning_content"] = "why"
    first, second = texts(tokenize([record], "deepseek_r1_distill"))
    assert "<think>\nwhy\n</think>\n\na1" in first and "<think>\n</think>\n\na2" in second and "why" not in second


def test_reasoning_after_a_prompt_that_rules_it_out_is_refused_with_the_switch():
    with pytest.raises(ad.DataError, match="<records>:1: .*no place for the reasoning.*enable_thinking"):
        tokenize([trace(0)], "qwen3_5_nothink")
    corpus = tokenize([trace(0)], "qwen3_5_nothink", variables={"enable_thinking": True})
    assert learned(corpus) == [["Thought 2.\n</think>\n\nAnswer 2.<|im_end|>"]]


def test_both_sides_of_a_preference_follow_the_generation_prompt():
    record = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    for per_turn, cue in ((None, "<think>\n</think>\n\n"), (False, "")):
        schema = ad.Preference(template=TRL["deepseek_r1_distill"], per_turn=per_turn)
        chosen, rejected = texts(ad.tokenize([record], hub(SMOL), schema=schema))
        assert f"｜>{cue}good" in chosen and f"｜>{cue}bad" in rejected


@pytest.mark.parametrize("per_turn", [None, True])
def test_max_tokens_drops_the_earliest_steps_but_not_the_task(per_turn):
    corpus = tokenize([trace(30)], "qwen3", max_tokens=600, per_turn=per_turn)
    assert 500 < max(len(document) for document in corpus) <= 600
    assert all("Be brief." in text and "Look it up" in text and "Task 1?" in text for text in texts(corpus))
    last = texts(corpus)[-1]
    assert "Answer 62." in last and "call00002" not in last
    assert re.findall(r"Town (\w+)", last) == re.findall(r"Rain (\w+)", last) != []


@pytest.mark.parametrize("way", ["tokenize", "stream"])
def test_a_state_of_whole_chats_loads_where_the_documents_are_the_same(tmp_path, way):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("q1", "a1", f"q{number}", "a2") for number in range(9)])

    def started(name, **options):
        data = getattr(ad, way)(path, hub(SMOL), schema=ad.Chat(template=TRL[name], **options))
        return iter(ad.Batches(ad.pack(data, 64), 1))

    def resumed(name):
        old, new = started(name, per_turn=False), started(name)
        next(old)
        new.set_state(old.get_state())
        return next(new)["input_ids"].tolist() == next(old)["input_ids"].tolist()

    assert resumed("qwen3")
    with pytest.raises(ad.DataError, match="other"):
        resumed("qwen3_5_nothink")
