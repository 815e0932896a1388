"""The tokenizer called "bytes", which needs no files."""

from collections.abc import Sequence

import numpy as np

from agnostic_data.ragged import offsets_of
from agnostic_data.store.tokenized import Encoded, Special, Vocabulary
from agnostic_data.tokenizers.tokenizer import Tokenizer


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of the text in UTF-8. Four special tokens follow them."""

    _SPECIAL = ("<eos>", "<bos>", "<pad>", "<mask>")
    unknown = None
    invents_spaces = False

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(260, Special(eos=256, bos=257, pad=258, mask=259))

    @property
    def special_tokens(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self._SPECIAL, 256)}

    @property
    def reads_spellings(self) -> bool:
        return False

    def encode(self, texts: Sequence[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8)
        return Encoded(ids, offsets_of(list(map(len, encoded))))

    def token_bytes(self, token: int) -> bytes:
        if token < 256:
            return bytes([token])
        if token < 256 + len(self._SPECIAL):
            return self._SPECIAL[token - 256].encode()
        return b""
