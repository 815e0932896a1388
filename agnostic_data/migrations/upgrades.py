"""Name the arguments with which a state from before a default changed may load. CHANGELOG.md has them all."""

from collections.abc import Sequence

from agnostic_data.layouts.layout import Layout


def steps_for_documents(layouts: Sequence[Layout]) -> str:
    """The steps that can apply to these layouts' kinds of documents."""
    types = [layout.table.parts.corpus_type for layout in layouts]
    has_text = any(layout.table.parts.tokenizer_hash for layout in layouts)
    has_pairs = any(one.kind == "pair" and not one.templated for one in types)
    steps = {
        "allow_special=True to the schema if a text spells a special token": has_text,
        "joined=False under a tokenizer that puts a space before each text": has_text and has_pairs,
        "named fields if a response is empty": any(one.kind in ("pair", "chat") for one in types),
        'filters=[("weight", "not in", [])] if a field such as weight leaves records out': True,
        "a list of the files that were read": True,
    }
    return _advice(steps)


def steps_for_layouts(layouts: Sequence[Layout], saved: Sequence[str] | None) -> str:
    """The steps that can apply to these layouts. `saved` has the options of the state's, if those are known."""
    has_left = any(layout.left for layout in layouts)
    has_cut = any('["truncate"' in layout.description for layout in layouts if layout.name == "pad")
    steps = {
        'side="right" to ad.pad for prompts': has_left and (saved is None or "side=right" in saved),
        'overflow="split" to ad.pad under format="classification"': has_cut
        and (saved is None or "overflow=split" in saved),
        "bos=True or eos=True to the layout for documents that hold their own": saved is None
        or any(layout.held.roles for layout in layouts),
    }
    return _advice(steps)


def _advice(steps: dict[str, bool]) -> str:
    apt = [step for step, applies in steps.items() if applies]
    return f" Version 0.1 had other defaults (see CHANGELOG.md), so pass {', or '.join(apt)}." if apt else ""
