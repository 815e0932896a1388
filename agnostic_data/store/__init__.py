"""Tokens on disk. A *store* is a folder with a manifest and some *parts*, each of which is a token file and its index.

Start with `info` and `documents`, which are all that the rest of the core sees, and `manifest`, which has the format.

- `tokenized` has the plain types that ingest hands over, and `writer` writes them as parts.
- `reader` opens a finished store. `gather` is the inner loop of a read, and `columns` has each document's values.
  `token_columns` has what is shared by all that give each token a value.
- `origins` leads from a document back to its file and record, with `Readers` that are handed in from above.
- `cache` lists and removes what is in a cache, and `verify` looks for damage.
"""
