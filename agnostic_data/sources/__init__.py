"""From a source to its records. A *record* is one row, line or object, before anything is known of its meaning.

Start with `types`, which has what every reader takes and gives. Then follow a source through these:

1. `finding` lists its files, with `patterns` for folders and globs.
2. `scanning` hashes them, and `cutting` says where they are split into *slices* that can be read separately.
3. `file_formats` tells which reader a file needs. Each reader has a module, such as `jsonl`, `tables` or `columnar`.
4. `reading.map_records` is the one loop over a slice's records. `rereading` uses it to find a stored record again.

To add a file format, write a `FileFormat` in a new module, and list it in `file_formats.FORMATS`.
"""
