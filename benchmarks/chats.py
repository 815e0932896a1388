"""Chats from a file to the first batch: against transformers' rendering without masks, and against TRL's trainers."""

import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import OURS, Run, in_new_process, print_speeds, race, timed

BATCH, LENGTH, ROUNDS = 8, 4096, 2
_RENDERED = "apply_chat_template, then our tokenizing of plain text (no masks)"
_TRL = "TRL's trainer, dataset_num_proc=2"
# ChatML, with the tags that TRL needs. The others get it without them, so we find the replies ourselves.
_TAGGED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SHORT = _TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
_QWEN3 = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text("utf-8")
_QWEN3_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
_ROLES = {"system": "system", "human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MOST_CHARACTERS = 5000  # So that no chat is truncated.

Record = dict[str, Any]


class Workload(NamedTuple):
    title: str
    count: int
    records: Callable[[], Iterator[Record]]
    documents: Callable[[Record], list[list[Record]]]  # The messages of each document that a record becomes.
    template: str
    trl_template: str


def _numbered(name: str, keep: Callable[[Record], bool]) -> Iterator[tuple[int, Record]]:
    """The real records of a ShareGPT file, over and over. Each gets its number, so that no two are equal."""
    records = json.loads((data.SHARED / name).read_text("utf-8"))
    return enumerate(itertools.cycle([one for one in records if keep(one) and len(str(one)) < _MOST_CHARACTERS]))


def _message(number: int, turn: Record, thinks: bool = False) -> Record:
    message: Record = {"role": _ROLES[turn["from"]], "content": f"{number}. {turn['value']}"}
    if turn["from"] == "function_call":
        message |= {"content": "", "tool_calls": [{"type": "function", "function": json.loads(turn["value"])}]}
    if thinks and message["role"] == "assistant":
        message["reasoning_content"] = f"This is request {number}. I should see whether one of the tools can help."
    return message


def _plain_chats() -> Iterator[Record]:
    for number, record in _numbered("sharegpt_tools_en.json", lambda record: record["tools"] == "[]"):
        yield {"messages": [_message(number, turn) for turn in record["conversations"]]}


def _tool_chats() -> Iterator[Record]:
    for number, record in _numbered("sharegpt_tools_en.json", lambda record: record["tools"] != "[]"):
        tools = [{"type": "function", "function": tool} for tool in json.loads(record["tools"])]
        # As JSON text, since a table can't hold tools whose parameters differ.
        yield {
            "messages": [_message(number, turn, True) for turn in record["conversations"]],
            "tools": json.dumps(tools),
        }


def _preferences() -> Iterator[Record]:
    for number, record in _numbered("sharegpt_dpo_en.json", bool):
        sides = {side: [_message(number, record[side])] for side in ("chosen", "rejected")}
        yield {"prompt": [_message(number, turn) for turn in record["conversations"]], **sides}


def _whole(record: Record) -> list[list[Record]]:
    return [record["messages"]]


def _for_each_user_turn(record: Record) -> list[list[Record]]:
    """Qwen3's template hides the reasoning before the last user turn, so each reply is seen only in one of these."""
    messages = record["messages"]
    return [messages[:at] for at, message in enumerate(messages) if at and message["role"] == "user"] + [messages]


def _both_sides(record: Record) -> list[list[Record]]:
    return [record["prompt"] + record[side] for side in ("chosen", "rejected")]


WORKLOADS = (
    Workload("chats under a short template", 20_000, _plain_chats, _whole, _SHORT, _TAGGED),
    Workload(
        "chats with tools and reasoning under Qwen3's template", 4_000, _tool_chats, _for_each_user_turn, _QWEN3, _QWEN3
    ),
    Workload("preferences under a short template", 6_000, _preferences, _both_sides, _SHORT, _SHORT),
)


def _with_first_batch(corpus: ad.Corpus, layout: Callable[..., ad.Rows]) -> int:
    ad.Batches(layout(corpus, LENGTH), BATCH, format="transformers")[0]
    return corpus.num_tokens


def _layout(workload: Workload) -> Callable[..., ad.Rows]:
    """As TRL lays them out."""
    return ad.pad if workload.records is _preferences else ad.pack


def ours(workload: Workload, path: Path, tokenizer: Any, cache: str) -> int:
    return _with_first_batch(ad.tokenize(path, tokenizer, cache_dir=cache), _layout(workload))


def rendered(workload: Workload, path: Path, tokenizer: Any, cache: str) -> int:
    texts = []
    with path.open(encoding="utf-8") as file:
        for record in map(json.loads, file):
            tools = json.loads(record["tools"]) if "tools" in record else None
            for messages in workload.documents(record):
                texts.append({"text": tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)})
    corpus = ad.tokenize(texts, tokenizer, schema=ad.Text(allow_special=True), cache_dir=cache)
    return _with_first_batch(corpus, _layout(workload))


def with_trl(workload: Workload, path: Path, tokenizer: Any, cache: str) -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = partial(LlamaForCausalLM, LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": LENGTH, "dataset_num_proc": 2}
    given = {"train_dataset": datasets.Dataset.from_json(str(path), cache_dir=cache), "processing_class": tokenizer}
    if workload.records is _preferences:
        trainer = DPOTrainer(model(), model(), DPOConfig(cache, **options), **given)
    else:
        trainer = SFTTrainer(model(), SFTConfig(cache, packing=True, assistant_only_loss=True, **options), **given)
    next(iter(trainer.get_train_dataloader()))


def _measured(way: Callable[..., Any], workload: Workload, path: Path, template: str) -> Run:
    """One tokenizer serves every table, so that they differ only in the template and the records."""
    tokenizer = AutoTokenizer.from_pretrained(data.SMOL)
    tokenizer.chat_template = template
    if template == _QWEN3:
        tokenizer.add_tokens(_QWEN3_TAGS)
    with tempfile.TemporaryDirectory() as cache:
        return timed(way, workload, path, tokenizer, cache)


def compare(workload: Workload, folder: Path, rounds: int = ROUNDS) -> None:
    path = folder / "chats.jsonl"
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in itertools.islice(workload.records(), workload.count))

    def contender(way: Callable[..., Any], template: str) -> Callable[[], Run]:
        # A fork has the imports, which take longer than the work. This process has loaded no tokenizer.
        return partial(in_new_process, _measured, way, workload, path, template, start="fork")

    quick = {OURS: contender(ours, workload.template), _RENDERED: contender(rendered, workload.template)}
    runs = race(quick, rounds, same_result=False)
    # A document may end with its last reply, and so lack the newline that the template puts after it.
    assert math.isclose(runs[OURS].result, runs[_RENDERED].result, rel_tol=0.01), f"Their tokens differ: {runs}"
    runs[_TRL] = contender(with_trl, workload.trl_template)()
    title = f"{workload.count:,} {workload.title} ({path.stat().st_size / 1e6:.0f} MB), from a file to the first batch"
    print_speeds(title, "records/s", workload.count, runs, {_RENDERED: 1, _TRL: 20})


def run(folder: Path) -> None:
    if not data.SHARED.exists():
        return print("\nThe chat benchmarks need ../shared/data, which is not here.")
    for workload in WORKLOADS:
        compare(workload, folder)
    return None
