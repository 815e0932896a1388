"""From a source to a store. This does the work of `tokenize`, `open_corpus` and `train_tokenizer`.

Start with `tokenizing`, and follow a call through these:

1. `request` checks the arguments.
2. `source` hashes the files, and works out the schema from the first record.
3. `build` looks for the store in the cache. If it is not there, `tasks` divides the work and `workers` hands it out.
4. `running` does one task. Records pass through the filters (`filtering`) and the user's `map` (`mapping`), and are
   encoded and written as parts. Chats may be encoded in other processes (`encoding_ahead`).
5. `build` joins the tasks' parts, and writes the manifest.

`opening` finds stores that are already there, and `training` feeds the same records to a tokenizer's trainer. The
package `streaming` runs the same tasks an era at a time.
"""
