"""Streams: a source that is tokenized a little at a time, while training goes on.

Each file is planned as one or more equal *shares*, by its name and size alone. The shares are shuffled and grouped into
*eras*. When an era is built, each of its shares becomes a slice of whole records, and the era becomes a store.

`api.streaming.stream` makes the `Eras`, which say what is in each era, and their `EraCache`, which decides when one is
built and removed. `listing` has the files as they were first seen, and `slices` cuts them.
"""
