"""Bytes on disks and in object stores. Nothing here knows about records or tokens.

Start with `locations`, which opens a path or a URL, and `folder`, which writes a file whole or not at all.

- Reading: `checked` maps files, and compares what is read with its checksums.
- Remote files: `urls` keeps their secrets, `retrying` serves each request, and `mirror` keeps local copies.
  `snapshots` pins a repository on the hub to a commit, and `file_systems` opens that, or an archive, as a folder.
- `locks` has the one lock between processes, and `failures` says why a file can't be used.

fsspec makes the requests, and lists and globs remote folders. We read its ranges ourselves, since its file objects take
a short reply for the end of the file, can't seek on a server that ignores ranges, and call a failing server's file
missing. Options are kept by URL, since a store's origins may hold no secret, and yet must lead back to their files.
"""
