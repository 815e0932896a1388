"""Documents that are made of other documents, and the places besides a store that tokens can lie in.

- `views` shows documents in chunks, in part or in another order. `split`, `dedup` and `concat` make such views too.
- `memory` and `token_files` give the documents of lists of ids, and of other tools' files.
- `save` writes any documents as a store, and `token_files` writes them as other tools' files.
"""
