"""One data loader for language models: the same batches in numpy, PyTorch and JAX.

`tokenize` turns files into a `Corpus`. `blocks`, `pack` or `pad` lays that out as `Rows`, which `mix` can combine.
`Batches` then gives the arrays of any step. To extend the library, see `agnostic_data.adapting`.

>>> import agnostic_data as ad
>>> corpus = ad.tokenize([{"text": "to be"}, {"text": "or not"}], "bytes")
>>> batches = ad.Batches(ad.pack(corpus, 16), batch_size=1)
>>> corpus.decode(batches[0]["input_ids"][0])
'or not<eos>to be<eos><pad><pad><pad>'
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agnostic_data.api.batches import Batches
    from agnostic_data.api.corpus import Corpus
    from agnostic_data.api.layouts import Rows, blocks, pack, pad
    from agnostic_data.api.mix import Mix, mix
    from agnostic_data.api.streaming import stream
    from agnostic_data.api.tokenizing import concat, open_corpus, tokenize
    from agnostic_data.build.training import train_tokenizer
    from agnostic_data.chat.schema import Chat
    from agnostic_data.config.pipeline import Config, load_config
    from agnostic_data.errors import DataError, DataWarning
    from agnostic_data.formats.masks import attention_mask, segment_sums
    from agnostic_data.objectives.fill_in_middle import FillInMiddle
    from agnostic_data.objectives.label_drop import LabelDrop
    from agnostic_data.objectives.masked_diffusion import MaskedDiffusion
    from agnostic_data.objectives.masked_lm import MaskedLM
    from agnostic_data.objectives.span_corruption import SpanCorruption
    from agnostic_data.schemas.pair import Pair
    from agnostic_data.schemas.preference import Preference
    from agnostic_data.schemas.prompt import Prompt
    from agnostic_data.schemas.text import Text
    from agnostic_data.schemas.tokens import Tokens

__version__ = "0.2.0"
__all__ = [
    "Batches",
    "Chat",
    "Config",
    "Corpus",
    "DataError",
    "DataWarning",
    "FillInMiddle",
    "LabelDrop",
    "MaskedDiffusion",
    "MaskedLM",
    "Mix",
    "Pair",
    "Preference",
    "Prompt",
    "Rows",
    "SpanCorruption",
    "Text",
    "Tokens",
    "attention_mask",
    "blocks",
    "concat",
    "load_config",
    "mix",
    "open_corpus",
    "pack",
    "pad",
    "segment_sums",
    "stream",
    "tokenize",
    "train_tokenizer",
]
# Each module is imported when one of its names is first used, so that serving batches loads no reader or schema.
_NAMES_BY_MODULE = {
    "api.batches": "Batches",
    "api.corpus": "Corpus",
    "api.layouts": "Rows blocks pack pad",
    "api.mix": "Mix mix",
    "api.streaming": "stream",
    "api.tokenizing": "concat open_corpus tokenize",
    "build.training": "train_tokenizer",
    "chat.schema": "Chat",
    "config.pipeline": "Config load_config",
    "errors": "DataError DataWarning",
    "formats.masks": "attention_mask segment_sums",
    "objectives.fill_in_middle": "FillInMiddle",
    "objectives.label_drop": "LabelDrop",
    "objectives.masked_diffusion": "MaskedDiffusion",
    "objectives.masked_lm": "MaskedLM",
    "objectives.span_corruption": "SpanCorruption",
    "schemas.pair": "Pair",
    "schemas.preference": "Preference",
    "schemas.prompt": "Prompt",
    "schemas.text": "Text",
    "schemas.tokens": "Tokens",
}


def __getattr__(name: str) -> Any:
    if name == "adapting":
        return importlib.import_module(f"{__name__}.adapting")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "adapting"]
