"""Provoke an error or a warning, take the advice out of its message, follow it, and succeed.

A situation is written as a config. It is met in three ways: in Python, with options on the command line, and as a
config file. Each piece of advice in the message is followed on its own.
"""

import ast
import functools
import inspect
import json
import re
import runpy
import shlex
import string
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pytest
import tokenizers
import yaml
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.cli.advice import respelled
from command import app
from helpers import MARKERS, ROOT, chat


class Situation(NamedTuple):
    says: str  # A pattern for the message.
    data: Any  # The records of a JSONL file, or the bytes of each file by its name.
    config: dict | None = None
    blanks: dict | None = None  # The values that a user would give to arguments which the message only names.
    unless: str = "^$"  # A pattern for advice that the message gives for another case.


def template(reply):
    """A chat template with no tags, which prints this for each reply."""
    loop = "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}REPLY{{ eos_token }}{% else %}"
    ending = "{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    return loop.replace("REPLY", reply) + ending


def layout(kind, length=128, **options):
    return {"layout": {"kind": kind, "length": length, **options}}


def chats(**options):
    return {"schema": {"kind": "chat", "template": MARKERS, **options}}


def flagged(turn, **keys):
    record = chat("a", "b", "c", "d")
    record["messages"][turn] |= keys
    return record


TEXT = [{"text": "to be or not"}]
PAIR = {"question": "Colour?", "answer": "blue"}
ALPACA = {"instruction": "a", "output": "b"}
PREFERENCE = {"prompt": "2+2=", "chosen": "4", "rejected": "5"}
THINKER = chat("a", "b", "c", "d")
THINKER["messages"][1]["reasoning_content"] = THINKER["messages"][3]["reasoning_content"] = "hmm"
LAST_REASONING = template("{% if loop.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}")
# The user's own functions, for the remedies that name map.
MINE = """
def with_context(record):
    return {"messages": [{"role": "system", "content": record["context"]}, *record["messages"]]}

def with_history(record):
    earlier = sum(record.get("history", []), [])
    return {"instruction": " ".join([*earlier, record["instruction"]]), "output": record["output"]}

def shifted_back(record):
    return {**record, "labels": [-100, *record["labels"][:-1]]}
"""

SITUATIONS = {
    "a revision of a local file": Situation("has no revisions", TEXT, {"revision": "v1"}),
    "overlap as context, with no weights": Situation(
        "overlapping rows",
        TEXT,
        {**layout("blocks", 4, stride=2, overlap="context"), "batches": {"batch_size": 1, "format": "xy"}},
        {"format": None},
        unless="xy",
    ),
    "a bad record": Situation("on_error", [*TEXT, {"text": 5}]),
    "a legacy encoding": Situation("not valid UTF-8", {"a.jsonl": b'{"text": "caf\xe9"}\n'}),
    "UTF-16": Situation("zero bytes", {"a.txt": "to be".encode("utf-16-le")}, unless="format"),
    "zero bytes": Situation("zero bytes", {"a.txt": b"to\0be"}, unless="encoding"),
    "one zero byte": Situation("a zero byte", {"a.txt": b"to\nbe\nor\0not"}),
    "a header or not": Situation(
        "may be a header",
        {"a.csv": b"Name,Size\n1+1,2\n"},
        {"schema": {"kind": "pair", "prompt": 0, "response": 1}},
    ),
    "a table with no header": Situation("no header", {"a.tsv": b"a b\tc d\ne f\tg h\n"}, unless=r"\.\.\.|rompt\W*$"),
    "an open quote": Situation("pair up", {"a.csv": b'text,id\nab,1\n"c"d,2\n'}, {"quotes": True}, unless="on_error"),
    "a title or a record": Situation(
        "may be a title", {"a.csv": b"a,\n1,2\n3,4\n5,6\n"}, {"schema": {"kind": "text", "field": 0}}
    ),
    "two delimiters": Situation(
        "parted by", {"a.csv": b"1,2;3\n4,5;6\n"}, {"schema": {"kind": "text", "field": 0}}, {"delimiter": ";"}
    ),
    "a folder of splits": Situation(
        "split", dict.fromkeys(["d/train.jsonl", "d/test.jsonl"], b'{"text": "a"}\n'), {"source": "d"}
    ),
    "a subset of a file": Situation("no subsets", TEXT, {"subset": "en"}, {"subset": None}),
    "a split of a file": Situation("no splits", TEXT, {"split": "test"}, {"split": None}),
    "preferences as x and y": Situation(
        "no place", [PREFERENCE], {"batches": {"batch_size": 1, "format": "xy"}}, {"format": None}, unless="xy"
    ),
    "padding as x and y": Situation(
        "the padding",
        TEXT,
        {**layout("pad", 4), "batches": {"batch_size": 1, "format": "xy"}},
        {"format": None},
        unless="xy|tail",
    ),
    "a padded tail as x and y": Situation(
        "the padding",
        TEXT,
        {**layout("blocks", 5, tail="pad"), "batches": {"batch_size": 1, "format": "xy"}},
        {"format": None},
        unless="xy|blocks",
    ),
    "filler as x and y": Situation(
        "filler rows",
        TEXT,
        {**layout("blocks", 4), "batches": {"batch_size": 2, "format": "xy"}},
        {"format": None},
        unless="xy",
    ),
    "packed pairs for an encoder": Situation(
        "whole pair",
        [PAIR],
        {**layout("pack"), "batches": {"batch_size": 1, "format": "encoder_decoder"}},
        unless="enc",
    ),
    "a text and a pair at once": Situation("not clear", [{"text": "a", **PAIR}], unless="0"),
    "a list of strings": Situation("list of strings", [{**PAIR, "answer": ["a", "b"]}], unless="on_error"),
    "a context beside a pair": Situation("'context'", [{"context": "It is blue.", **PAIR}]),
    "a system prompt beside Alpaca": Situation("'system'", [{"system": "Be brief.", **ALPACA}]),
    "a context beside a preference": Situation("'context'", [{"context": "Add.", **PREFERENCE}]),
    "a context beside a chat": Situation(
        "'context'", [{"context": "It is blue.", **chat("a", "b")}], chats(), {"map": "mine:with_context"}
    ),
    "a context beside a pair that is a chat": Situation("'context'", [{"context": "It is blue.", **PAIR}], chats()),
    "a context beside a prompt": Situation(
        "'context'", [{"context": "It is blue.", "prompt": "Colour?"}], {"schema": {"kind": "prompt"}}
    ),
    "reasoning beside a pair": Situation("'rationale'", [{"rationale": "Look up.", **PAIR}]),
    "a second text": Situation("'text_pair'", [{"text": "A dog runs.", "text_pair": "It moves."}]),
    "a margin": Situation("'margin'", [{"margin": 0.5, **PREFERENCE}]),
    "an image": Situation("'image'", [{"image": "a.png", **PAIR}]),
    "a setting": Situation("'train_on_inputs'", [{"train_on_inputs": True, **PAIR}]),
    "a bad response": Situation("'label'", [{"label": False, **PAIR}, {"label": True, **PAIR}]),
    "a weight": Situation("'weight'", [{"weight": weight, **PAIR} for weight in (-0.5, 0, 1)]),
    "a weight in a table": Situation("'weight'", {"a.csv": b"question,answer,weight\na,b,-0.5\nc,d,1\n"}),
    "a mask of another name": Situation("'response_mask'", [{"input_ids": [5, 6], "response_mask": [0, 1]}]),
    "labels as a mask": Situation("only 0 and 1", [{"input_ids": [5, 6], "loss_mask": [-100, 6]}], unless="on_error"),
    "a response as labels": Situation("not the ids", [{"input_ids": [5, 6], "labels": [7]}]),
    "labels at odds with a mask": Situation(
        "To choose", [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "loss_mask": [0, 0, 1]}]
    ),
    "shifted labels": Situation(
        "is shifted", [{"input_ids": [5, 6, 7], "labels": [-100, 7, -100]}], blanks={"map": "mine:shifted_back"}
    ),
    "a prompt that fills the row": Situation("cutting the start", [PAIR], layout("pad", 7), unless="length"),
    "a cap on a chat's prompt": Situation("cut through", [chat("a", "b")], chats() | layout("pad", max_prompt=64)),
    "a special token in a chat": Situation(
        "spells", [chat("a", "b<|endoftext|>c")], chats() | {"tokenizer": "tokenizer.json"}
    ),
    "a special token in a preference": Situation(
        "spells",
        [{**PREFERENCE, "prompt": chat("a<|endoftext|>")["messages"]}],
        chats(kind="preference") | {"tokenizer": "tokenizer.json"},
    ),
    "a special token in a text": Situation("spells", [{"text": "a<|endoftext|>b"}], {"tokenizer": "tokenizer.json"}),
    "a special token in a pair": Situation(
        "spells", [{**PAIR, "answer": "a<|endoftext|>b"}], {"tokenizer": "tokenizer.json"}
    ),
    "unknown tokens": Situation("does not know", [{"text": "\u732b"}], {"tokenizer": "tokenizer.json"}),
    "no chat template": Situation("no chat template", [chat("a", "b")], blanks={"template": MARKERS}),
    "reasoning that is printed once": Situation(
        "reasoning", [THINKER], chats(template=LAST_REASONING, per_turn=False), unless="on_e"
    ),
    "reasoning that is never printed": Situation(
        "reasoning", [THINKER], chats(template=template("{{ m.content }}")), unless="on_error"
    ),
    "a bad reply when all is learned": Situation(
        "learns every", [flagged(1, train=False)], chats(train_on="all"), unless='"all"'
    ),
    "a question that is to be learned": Situation("only the assistant's", [flagged(0, train=True)], chats()),
    "a history after a plain pair": Situation(
        "would be left out", [ALPACA, {**ALPACA, "history": [["c", "d"]]}], blanks={"map": "mine:with_history"}
    ),
    "a variable that is not read": Situation(
        "'brief'",
        [chat("a", "b")],
        chats(variables={"brief": True}),
        {"template": "{{ brief }}" + template("{{ m.content }}"), "variables": None},
    ),
    "a chat with no reply": Situation("no reply", [chat("a")], chats(), unless="on_error"),
    "a long document": Situation("needs 13 slots", TEXT, layout("pad", 8, overflow="error")),
    "too few tokens for a block": Situation("Add data", TEXT, layout("blocks")),
    "the end of the blocks": Situation("the last tokens", TEXT, layout("blocks", 8)),
    "pairs in blocks": Situation("ad.pack|kind\\W+pack", [PAIR] * 4, layout("blocks", 47)),
    "preferences in blocks": Situation("stay whole", [PREFERENCE], layout("blocks")),
    "a split preference": Situation("can't be split", [PREFERENCE], layout("pad", overflow="split")),
    "packed prompts": Situation("row for each", [{"prompt": "a"}], {"schema": {"kind": "prompt"}, **layout("pack")}),
    "no BOS": Situation(
        "no BOS id", [{"input_ids": [5, 6]}], {"tokenizer": None, **layout("pad", bos=True)}, unless=r"true|\.\.\."
    ),
    "padding before a response": Situation("follows", [PAIR], layout("pad", side="left", train_on_padding=True)),
    "lengths of varying rows": Situation(
        "lets it vary", TEXT, {"batches": {"batch_size": 1, "length": 64, "width": "longest"}}
    ),
    "too few rows": Situation("too few", TEXT, {"batches": {"batch_size": 2, "last": "drop"}}, unless="drop"),
    "extras as x and y": Situation(
        "no place for extras",
        TEXT,
        {**layout("blocks", 4), "batches": {"batch_size": 1, "format": "xy", "extras": ["document"]}},
        {"format": None},
        unless="xy",
    ),
    "filler in regression": Situation(
        "are floats",
        [{"text": "a", "label": 0.5}] * 3,
        {"columns": ["label"], "batches": {"batch_size": 2, "format": "classification"}},
    ),
    "answers in generation": Situation(
        "without their answers", [PAIR], {"batches": {"batch_size": 1, "format": "generation"}}, unless="generation"
    ),
}


@functools.cache
def letters():
    """The definition of a tokenizer whose special tokens a text can spell."""
    vocabulary = {letter: number for number, letter in enumerate([*string.printable, "<unk>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer.to_str()


def said_by(action):
    """The messages of the warnings that `action` gives, and its error's message or None."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ad.DataWarning)
        try:
            action()
            error = None
        except ad.DataError as raised:
            error = str(raised)
    return [str(warning.message) for warning in caught], error


def merged(config, change):
    """A schema or a layout of the same kind keeps its other options, and a chat's template always stays."""
    config = dict(config)
    for key, given in change.items():
        value = {"kind": given} if key == "schema" and isinstance(given, str) else given
        if isinstance(old := config.get(key), dict):
            same_kind = value.get("kind", old.get("kind")) == old.get("kind")
            value = {name: old[name] for name in old if same_kind or name in ("template", "length")} | value
        config[key] = value
    return config


def filled(change, blanks):
    return {
        key: filled(value, blanks)
        if isinstance(value, dict)
        else blanks.get(key, "...")
        if value in (..., "...")
        else value
        for key, value in change.items()
    }


def invoke(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


class InPython:
    @staticmethod
    def run(config):
        config = dict(config)
        schema, rows, batches = (dict(config.pop(key, {})) for key in ("schema", "layout", "batches"))
        if "map" in config:
            config["map"] = runpy.run_path("mine.py")[config["map"].removeprefix("mine:")]
        corpus = ad.tokenize(**config, schema=getattr(ad, schema.pop("kind").title())(**schema) if schema else None)
        return ad.Batches(getattr(ad, rows.pop("kind"))(corpus, **rows), **batches)[0]

    @staticmethod
    def advice(message):
        for name, arguments, key, python in re.findall(
            r'ad\.(\w+)(?:\((.*?)\))?|(\w+)=(?!ad\.)(\[\(.*?\)\]|\[.*?\]|"[^"]*"|\w*)', message
        ):
            if name:
                call = ast.parse(f"f({arguments})", mode="eval").body
                options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
                if name.istitle():
                    names = inspect.signature(getattr(ad, name)).parameters
                    options |= dict(zip(names, map(ast.literal_eval, call.args), strict=False))
                yield {"schema" if name.istitle() else "layout": {"kind": name.lower(), **options}}
                continue
            value = ast.literal_eval(python or "...")
            takers = {"": [ad.tokenize], "layout": [ad.pad, ad.blocks], "batches": [ad.Batches], "schema": [ad.Chat]}
            section = next(at for at in takers if any(key in inspect.signature(one).parameters for one in takers[at]))
            if key == "format" and value not in ("text", "csv"):  # It is an argument of both.
                section = "batches"
            yield {section: {key: value}} if section else {key: value}


class WithOptions:
    @staticmethod
    def run(config):
        config = dict(config)
        options = ["inspect", config.pop("source"), "--tokenizer", config.pop("tokenizer") or "none", "--json"]
        if "schema" in config:
            options += ["--schema", json.dumps(config.pop("schema"))]
        for key, value in config.items():
            inner = {f"{key}.{name}": one for name, one in value.items()} if isinstance(value, dict) else {key: value}
            options += [
                f"--set={path}={one if path == 'delimiter' else json.dumps(one)}" for path, one in inner.items()
            ]
        return invoke(*options)

    @staticmethod
    def advice(message):
        assert not re.search(r"\bad\.|(?<![\w.])(?<!--set )\w+=", message), "It names something of Python's."
        word = r"(?:'[^']*'|[\w-]+(?:\.\w+)*)"
        for options in re.findall(rf"--schema {word}|(?: ?--set [\w.]+={word}?)+", message):
            words, change = shlex.split(options), {}
            for option, given in zip(words[::2], words[1::2], strict=True):
                path, value = ("schema", given) if option == "--schema" else given.split("=", 1)
                *section, key = path.split(".")
                (change.setdefault(section[0], {}) if section else change)[key] = (
                    yaml.safe_load(value) if value else ...
                )
            yield change


class InAConfig:
    @staticmethod
    def run(config):
        Path("config.json").write_text(json.dumps(config))
        return invoke("inspect", "config.json", "--json")

    @staticmethod
    def advice(message):
        assert not re.search(r"\bad\.|\w=|--set", message), "It names something that is not a config's."
        keys = "|".join([*inspect.signature(ad.tokenize).parameters, "layout", "batches"])
        return map(
            yaml.safe_load,
            re.findall(
                rf'\b(?:{keys}): (?:\{{(?:"[^"]*"|[^}}])*\}}|\[\[.*?\]\](?!\])|\[.*?\]|\w[\w-]*|\.\.\.)', message
            ),
        )


@pytest.mark.parametrize("way", [InPython, WithOptions, InAConfig])
@pytest.mark.parametrize("name", SITUATIONS)
def test_each_remedy_in_a_message_works(name, way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    says, data, own_config, blanks, unless = SITUATIONS[name]
    files = {"a.jsonl": msgspec.json.Encoder().encode_lines(data)} if isinstance(data, list) else data
    for file, content in files.items():
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_bytes(content)
    Path("tokenizer.json").write_text(letters())
    Path("mine.py").write_text(MINE)
    config = {"source": file, "tokenizer": "bytes", **layout("pad"), "batches": {"batch_size": 1}, **(own_config or {})}

    told, error = said_by(lambda: way.run(config))
    message = next((text for text in (*told, error or "") if re.search(says, text)), None)
    assert message, (told, error)
    changes = [filled(change, blanks or {}) for change in way.advice(message)]
    changes = [change for change in changes if not re.search(unless, json.dumps(change))]
    assert changes, message
    for change in changes:
        told, error = said_by(lambda change=change: way.run(merged(config, change)))
        assert error is None and not told, f"{message}\nThe advice: {change}\nIt gave: {error or told}"


def test_the_type_of_a_raw_token_file_can_be_given_as_advised(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(bytes([5, 0] * 600))
    command = ["inspect", str(path), "--json"]
    _, error = said_by(lambda: invoke(*command))
    assert json.loads(invoke(*command, *re.search(r"--set \S+", error)[0].split()))["summary"]["tokens"] == 600


@pytest.mark.parametrize("mistake", [{"block": 24}, {"mask_id": 256}])
def test_the_remedies_of_masked_diffusion_work(mistake):
    def run(changes):
        noise = ad.MaskedDiffusion(**{"mask_id": 300, **changes})
        return said_by(lambda: ad.Batches(ad.pad(ad.tokenize(TEXT, "bytes"), 128), 1, transform=noise)[0])

    told, error = run(mistake)
    name, value = re.search(r"Set the transform's (\w+) to (\d+)", error or told[0]).groups()
    assert name in mistake and not any(run({name: int(value)}))


def test_the_users_own_text_is_not_respelled():
    message = "/data/split=train/a.jsonl:1: the field 'x' is 'say header=True to ad.Chat()'. Try --set encoding=cp1252."
    assert respelled(message, in_config=False) == respelled(message, in_config=True) == message


def messages_in_the_source():
    """Each string that reads like a sentence, with its place. Docstrings, reprs and what is hashed are left out."""
    for path in [*(ROOT / "agnostic_data").rglob("*.py"), *(ROOT / "adapters").rglob("*.py")]:
        nodes = [] if path.name == "stream_identity.py" else [ast.parse(path.read_bytes())]
        while nodes:
            node = nodes.pop()
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "advise":
                callee = "".join(one.value for one in node.args if isinstance(one, ast.Constant))
                named = ", ".join(f"{one.arg}=" for one in node.keywords if one.arg not in (None, "elsewhere"))
                yield f"{path.name}:{node.lineno}", f"{callee}({named})" if named else callee
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                if not re.search(r"<\w+ |\{%|\(\?", node.value):  # HTML, Jinja and regular expressions.
                    yield f"{path.name}:{node.lineno}", node.value
            elif getattr(node, "name", "") != "__repr__":
                nodes += ast.iter_child_nodes(node)


def public_arguments():
    """The adapters' arguments are read from their source, which is quicker than importing their frameworks."""
    public = [getattr(ad, name) for name in ad.__all__ if not name.startswith("Data")]
    methods = [one for kind in public for name, one in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"]
    names = {name for one in (*public, *methods) for name in inspect.signature(one).parameters}
    for path in (ROOT / "adapters").rglob("*.py"):
        functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
        for function in (one for one in functions if not re.match("_[^_]", one.name)):
            names |= {argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)}
    return names


OF_TRAINERS = {"max_length", "ignore_data_skip", "num_train_epochs", "cp_size", "sp_size"}
ONLY_HASHED = {"names"}


def test_every_argument_that_a_message_names_exists():
    known, wrong, seen = public_arguments() | OF_TRAINERS | ONLY_HASHED, [], set()
    for place, text in messages_in_the_source():
        names = re.findall(r"(?<![\w-])([a-z_]+)=(?!=)", text)
        seen.update(names)
        wrong += [(place, name) for name in names if name not in known]
        for name, arguments in re.findall(r"\bad\.(\w+)(\([^)]*)?", text):
            takes = inspect.signature(getattr(ad, name)).parameters
            wrong += [(place, f"{name}({key}=)") for key in re.findall(r"(\w+)=", arguments) if key not in takes]
    assert {"on_error", "overflow", "device"} <= seen
    assert not wrong
