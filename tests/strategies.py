from dataclasses import dataclass, replace

from hypothesis import assume
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.conformance.corpora import Chats, Described, Ids, Preferences, Prompts, Records, Texts, rendered
from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.reference_transforms import LabelDrop, MaskedLM
from agnostic_data.conformance.scenarios import Scenario
from agnostic_data.conformance.sources import Source

WORDS = st.text("abé😀", min_size=1, max_size=4)
# The suite's markers, with reasoning in brackets. Like Qwen3's template, it hides that before the last user turn.
REWRITES_HISTORY = (
    "{% for message in messages %}{{ message.role[0] | upper }}:"
    "{% if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "({{ message.reasoning_content }}){% endif %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)


@dataclass(frozen=True)
class ReasoningChats(Records):
    """Chats that end with a reply, under a template that rewrites history. One may become several documents."""

    kind = "chat"
    templated: bool = True

    def schema(self):
        return ad.Chat(field="messages", template=REWRITES_HISTORY)

    def documents_of(self, record):
        """Each reply is rendered as inference would see and write it. If that extends a document, it joins it."""
        messages = record["messages"]
        documents = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            ids, replies = rendered(with_recent_reasoning(messages[: turn + 1]))
            spans = replies[-1:]
            if documents and ids[: len(documents[-1].ids)] == documents[-1].ids:
                spans = [*(documents.pop().spans or ()), *spans]
            documents.append(Document(ids, condition=spans[0][0], spans=spans))
        return documents


def with_recent_reasoning(messages):
    """The messages with the reasoning since the last user turn written into their content."""
    return [
        {**one, "content": f"({one['reasoning_content']}){one['content']}"}
        if "reasoning_content" in one and all(later["role"] != "user" for later in messages[turn:])
        else one
        for turn, one in enumerate(messages)
    ]


@dataclass(frozen=True)
class PromptsOf(Described):
    """The prompt of each learned reply of some chats."""

    chats: Records
    kind = "prompt"
    templated = True

    @property
    def special(self):
        return self.chats.special

    def parts(self):
        return [
            [Document(one.ids[:start], condition=start, spans=[]) for one in part for start, _ in one.spans or ()]
            for part in self.chats.parts()
        ]

    def build(self):
        return self.chats.build().prompts()


@st.composite
def id_corpora(draw, eos=(None, 2), pairs=(False, True)):
    """Plain text, or pairs with some plain text among them."""
    has_pairs = draw(st.sampled_from(pairs))
    id_lists = st.lists(st.sampled_from([0, 1, 2, 5, 6, 7, 65535]), max_size=12)
    documents = []
    for ids in draw(st.lists(id_lists, min_size=1, max_size=12)):
        condition = draw(st.integers(0, len(ids)) | st.none()) if has_pairs else None
        documents.append(Document(ids, condition))
    assume(any(document.ids for document in documents))
    return Ids(documents, bos=draw(st.sampled_from([None, 1])), eos=draw(st.sampled_from(eos)))


@st.composite
def conversations(draw):
    """The last reply is always learned, and a question may follow it."""
    messages = [{"role": "system", "content": draw(WORDS)}] if draw(st.booleans()) else []
    for weight in [*draw(st.lists(st.sampled_from([1, 0]), max_size=2)), 1]:
        messages.append({"role": "user", "content": draw(WORDS)})
        messages.append({"role": "assistant", "content": draw(WORDS), "weight": weight})
    if draw(st.booleans()):
        messages.append({"role": "user", "content": draw(WORDS)})
    return messages


def records(**fields):
    return st.lists(st.fixed_dictionaries(fields), min_size=1, max_size=8)


def chat_corpora():
    train_on = st.sampled_from(["assistant", "last", "all"])
    return st.builds(Chats, records(messages=conversations()), train_on=train_on, per_turn=st.booleans())


@st.composite
def reasoning_conversations(draw):
    """A question gets one reply, or several with tool results between. Any may have reasoning, or a weight of 0."""
    reply = {"role": st.just("assistant"), "content": WORDS, "weight": st.sampled_from([1, 1, 0])}
    replies = st.lists(st.fixed_dictionaries(reply, optional={"reasoning_content": WORDS}), min_size=1, max_size=3)
    messages = []
    for exchange in draw(st.lists(replies, min_size=1, max_size=3)):
        for number, message in enumerate(exchange):
            messages += [{"role": "tool" if number else "user", "content": draw(WORDS)}, message]
    return [*messages[:-1], {**messages[-1], "weight": 1}]


def reasoning_corpora():
    chats = st.builds(ReasoningChats, records(messages=reasoning_conversations()))
    return chats | st.builds(PromptsOf, chats)


def preference_corpora():
    return st.builds(Preferences, records(prompt=WORDS, chosen=WORDS, rejected=WORDS), templated=st.booleans())


def labelled_corpora():
    return st.builds(Texts, records(text=WORDS, label=st.integers(0, 3)), columns=st.just(["label"]))


def prompt_corpora():
    from_chats = st.builds(Prompts, records(prompt=conversations()), templated=st.just(True))
    return st.builds(Prompts, records(prompt=WORDS)) | from_chats


@st.composite
def sources(draw, corpora=None, length=None, mixable=False, layouts=("blocks", "pack", "pad")):
    """A corpus of ids, or one of `corpora`, in any layout that takes it."""
    corpus = draw(id_corpora() if corpora is None else corpora)
    tokenized = not isinstance(corpus, Ids)
    refused = {"preference": ["blocks"], "prompt": ["blocks", "pack"]}.get(corpus.kind, [])
    layout = draw(st.sampled_from([name for name in layouts if name not in refused]))

    required = {}
    if layout == "blocks":
        optional = {"stride": st.integers(1, 11), "tail": st.sampled_from(["drop", "pad"])}
        (optional if corpus.kind == "text" else required)["isolate"] = st.booleans()
    else:
        optional = {"overflow": st.sampled_from(["truncate", "drop"] if refused else ["split", "truncate", "drop"])}
    if layout == "pack":
        optional["window"] = st.integers(2, 7)
    if layout == "pad" and corpus.kind != "text" and not (tokenized and corpus.templated):
        optional["max_prompt"] = st.integers(0, 4)
    if layout == "pad" and not mixable:
        if corpus.kind == "prompt" or draw(st.booleans()):
            optional["side"] = st.sampled_from(["left", "right"])
        else:
            optional["train_on_padding"] = st.just(True)
    if not mixable:
        optional["pad_id"] = st.sampled_from([0, 70_000])
    if tokenized:
        optional |= {"bos": st.booleans(), "eos": st.booleans()}

    length = length or draw(st.integers(4, 48) if tokenized else st.integers(1, 9))
    return Source(corpus, layout, length, draw(st.fixed_dictionaries(required, optional=optional)))


@st.composite
def mixture_weights(draw):
    """One weight is 1, so that they have no common factor."""
    weights = draw(st.permutations([draw(st.integers(0, 5)), 1, draw(st.integers(0, 3))]))
    return dict(zip("abc", weights, strict=True))


@st.composite
def scenarios(draw, alone=None):
    """One source from `alone`, or by default ids that may be mixed. Every batch size is a multiple of 4."""
    mixed = alone is None and draw(st.booleans())
    if mixed:
        mixable = sources(id_corpora(eos=[2]), length=draw(st.integers(2, 8)), mixable=True)
        named = {name: draw(mixable) for name in "abc"}
    else:
        named = {"": draw(sources() if alone is None else alone)}
    counts = [len(source.expected_rows()) for source in named.values()]
    assume(all(counts))
    num_rows = draw(st.integers(1, 30)) if mixed else counts[0]
    optional = {
        "seed": st.integers(0, 2**64 - 1),
        "shuffle": st.sampled_from([True, False, "local"]),
        "epochs": st.integers(1, 3),
        "width": st.sampled_from(["longest", [1]]),
        "group_by_length": st.integers(2, 9),
    }
    if num_rows >= 8:
        optional["last"] = st.just("drop")
    phases = {row: draw(mixture_weights()) for row in (0, draw(st.integers(0, num_rows - 1)))} if mixed else None
    batch_size = draw(st.sampled_from([4, 8, {0: 4, 2: 8}, {0: 8, 1: 4, 3: 8}]))
    return Scenario(named, batch_size, draw(st.fixed_dictionaries({}, optional=optional)), phases, num_rows)


@st.composite
def whole_pairs(draw):
    """One pair in each row, padded on the right."""
    corpus = draw(id_corpora(pairs=[True]).filter(lambda corpus: corpus.kind == "pair"))
    optional = {"overflow": st.just("drop"), "max_prompt": st.integers(0, 4), "pad_id": st.just(70_000)}
    return Source(corpus, "pad", draw(st.integers(2, 14)), draw(st.fixed_dictionaries({}, optional=optional)))


@st.composite
def formatted_scenarios(draw, format):
    """A scenario that suits `format`, perhaps with transforms and micro-batches."""
    if format == "encoder_decoder":
        suitable = scenarios(whole_pairs())
    elif format == "generation":
        suitable = scenarios(sources(prompt_corpora()))
    elif format == "classification":
        suitable = scenarios(sources(labelled_corpora(), layouts=["pad"]))
    elif format == "xy":
        suitable = scenarios()
    else:
        suitable = scenarios() | scenarios(sources(chat_corpora() | preference_corpora()))
    scenario = draw(suitable)

    choices = [LabelDrop(0.5)]
    if not (format == "transformers" and scenario.packed):
        choices.append(MaskedLM(3, 60, probability=0.6, keep=(2,)))
    transforms = draw(st.lists(st.sampled_from(choices), unique=True))
    options = {**scenario.options, "format": format, "accumulate": draw(st.sampled_from([None, 2]))}
    return replace(scenario, options=options, transforms=transforms)
