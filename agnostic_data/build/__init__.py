"""From a source to a store. This is where `tokenize`, `stream` and `train_tokenizer` are.

Start with `tokenizing`, and follow a call through these:

1. `request` checks the arguments.
2. `source` hashes the files, and works out the schema from the first record.
3. `build` looks for the store in the cache. If it is not there, `tasks` divides the work and `workers` hands it out.
4. `running` does one task. Records pass through the filters (`sieve`) and the user's `map` (`mapping`), and are encoded
   and written as parts. Chats may be encoded in other processes (`encoding_ahead`).
5. `build` joins the tasks' parts, and writes the manifest.

`streaming` runs the same tasks an era at a time, and `training` feeds the same records to a tokenizer's trainer.
"""
