"""Streams: a source that is tokenized a little at a time, while training goes on.

Each file is planned as one or more equal *shares*, by its name and size alone. The shares are shuffled and grouped into
*eras*. When an era is built, each of its shares becomes a slice of whole records, and the era becomes a store.

Start with `source`, which has `stream`. The other modules answer two questions:

- What is in an era? `eras` puts it together from `listing`, `slices`, `locating` and `era_build`.
- When is it built and removed? `keeper` decides, with `fetching`, `background` and `room`.
"""
