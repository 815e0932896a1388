"""Bytes on disks and in object stores. Nothing here knows about records or tokens.

Start with `locations`, which opens a path or a URL, and `folder`, which writes a file whole or not at all.

- Finding files: `patterns` lists a folder or a glob, and `urls` takes a URL apart.
- `archives` opens zip and tar files as folders, and `pointers` knows what Git LFS leaves in place of a file.
- Remote files: `retrying`, `credentials` and `fetched` serve each request. `snapshots` pins a repository on the hub to
  a commit, and `mirror` keeps local copies of a remote store's files.
- Reading a store: `maps` keeps the memory maps, and `checked` compares the blocks that are read with their `sums`.
- `sealed` is for small JSON files with a checksum, and `locks` has the one lock between processes.
- `obstacles` names why a sound file can't be opened.
"""
