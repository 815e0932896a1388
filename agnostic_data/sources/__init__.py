"""From a source to its records. A *record* is one row, line or object, before anything is known of its meaning.

Start with `types`, which has what every reader takes, and `blocks`, which has what it gives. Then follow a source:

1. `finding` lists its files, with `patterns` for folders and globs.
2. `scanning` hashes them, and `cutting` says where they are split into *slices* that can be read separately.
3. `file_formats.read_blocks` reads a slice with its format's reader, such as `jsonl`, `tables` or `columnar`.
4. `rereading` finds a stored record again.

To add a file format, write a `FileFormat` in a new module, and list it in `file_formats.FORMATS`. If its reader finds
records one by one, `blocks.in_blocks` makes the blocks.
"""
