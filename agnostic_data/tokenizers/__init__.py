"""From text to token ids, with the same interface for every tokenizer library.

Start with `tokenizer`, which has that interface, and `loading`, which makes one from what the user passed.

- `huggingface`, `other_libraries`, `byte_tokenizer` and `python_tokenizer` implement it for each kind of tokenizer.
- `pretrained` reads the configs beside a ``tokenizer.json`` as transformers would, from a `repository`.
- `fast_engine` and `word_memo` are quicker ways to the ids of a ``tokenizer.json``, which check themselves against the
  `tokenizers` library as they run.
- `special_spellings` keeps the spelling of a special token as text, and `spelling` serves the search for a text.
- `long_text` encodes a very long document in bounded memory.
"""
