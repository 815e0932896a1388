"""From a source to a store. This does the work of `tokenize`, `open_corpus` and `train_tokenizer`.

Follow a call to `tokenize` through these:

1. `request` checks the arguments.
2. `source` hashes the files, settles the `Recipe` from the first record, and divides the work into `tasks`.
3. `build` looks for the store in the cache. If it is not there, `build_store` has `workers` run the missing tasks.
4. `recipe` does one task. `reading` takes each block through the `filters` and the user's `map` (`mapping`). Its
   `examples` and `columns` are gathered into batches, which are encoded and written as parts.
5. `build_store` joins the tasks' parts into a manifest.

`opening` finds stores that are already there, and `training` feeds the same blocks to a tokenizer's trainer. The
package `streaming` calls `build_store` for each era.
"""
