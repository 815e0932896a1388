"""Streams: a source that is tokenized a little at a time, while training goes on.

Each file is planned as one or more equal *shares*, by its name and size alone. The shares are shuffled and grouped into
*eras*. When an era is built, each of its shares becomes a slice of whole records, and the era becomes a store.

`api.streaming.stream` makes the `Eras` and their `EraCache`. The modules here answer two questions:

- What is in an era? `eras` puts it together from `listing`, `info`, `slices`, `locating` and `era_build`.
- When is it built and removed? `era_cache` decides, with `fetching`, `background` and `room`.
"""
