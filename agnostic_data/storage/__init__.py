"""Bytes on disks and in object stores. Nothing here knows about records or tokens.

Start with `locations`, which opens a path or a URL, and `folder`, which writes a file whole or not at all.

- Reading: `maps` keeps the memory maps, and `checked` compares what is read with its checksums.
- Remote files: `urls` keeps their secrets, `retrying` serves each request, and `mirror` keeps local copies.
  `snapshots` pins a repository on the hub to a commit, and `file_systems` opens that, or an archive, as a folder.
- `locks` has the one lock between processes, and `failures` says why a file can't be used.
"""
