from hypothesis import assume
from hypothesis import strategies as st

from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.scenarios import Scenario, Source


@st.composite
def sources(draw, length=None, mixable=False):
    pairs = draw(st.booleans())
    documents = []
    for ids in draw(
        st.lists(st.lists(st.sampled_from([0, 1, 2, 5, 6, 7, 65535]), max_size=12), min_size=1, max_size=12)
    ):
        documents.append(Document(ids, draw(st.none() | st.integers(0, len(ids))) if pairs else None))
    assume(any(document.ids for document in documents))
    layout = draw(st.sampled_from(["blocks", "pack", "pad"]))
    optional = {"overflow": st.sampled_from(["split", "truncate", "drop"])}
    if layout == "blocks":
        optional = {"stride": st.integers(1, 11), "isolate": st.booleans(), "tail": st.sampled_from(["drop", "pad"])}
    if layout == "pad" and any(document.condition is not None for document in documents):
        optional["max_prompt"] = st.integers(0, 4)
    if layout == "pad" and not mixable:
        optional |= draw(st.sampled_from([{"side": st.just("left")}, {"train_on_padding": st.just(True)}]))
    if not mixable:
        optional["pad_id"] = st.sampled_from([0, 70_000])
    options = draw(st.fixed_dictionaries({}, optional=optional))
    eos = 2 if mixable else draw(st.sampled_from([None, 2]))
    return Source(documents, layout, length or draw(st.integers(1, 9)), options, draw(st.sampled_from([None, 1])), eos)


@st.composite
def scenarios(draw):
    """Every batch size is a multiple of 4."""
    if mixed := draw(st.booleans()):
        length = draw(st.integers(2, 8))
        named = {name: draw(sources(length, mixable=True)) for name in "abc"}
    else:
        named = {"": draw(sources())}
    counts = [len(source.expected_rows()) for source in named.values()]
    assume(all(counts))
    num_rows = draw(st.integers(1, 30)) if mixed else counts[0]
    optional = {
        "seed": st.integers(0, 2**64 - 1),
        "shuffle": st.booleans(),
        "epochs": st.integers(1, 3),
        "width": st.sampled_from(["longest", [1]]),
        "group_by_length": st.integers(2, 9),
        **({"last": st.just("drop")} if num_rows >= 8 else {}),
    }
    weights = st.permutations([draw(st.integers(0, 5)), 1, draw(st.integers(0, 3))]).map(
        lambda drawn: dict(zip("abc", drawn, strict=True))
    )
    phases = {0: draw(weights), draw(st.integers(1, 20)): draw(weights)} if mixed else None
    batch_size = draw(st.sampled_from([4, 8, {0: 4, 2: 8}, {0: 8, 1: 4, 3: 8}]))
    return Scenario(named, batch_size, draw(st.fixed_dictionaries({}, optional=optional)), phases, num_rows)
