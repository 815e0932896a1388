"""A whole pipeline, described in a YAML or JSON file. docs/config.md lists the keys.

Start reading at `pipeline.py`, whose `load_config` takes a config through three steps:

1. `parsing.py` reads the file into `Section`s, which are dicts that remember their lines.
2. `checking.py` checks each key and type, and returns plain dicts, the *settings*.
3. `pipeline.py` builds corpora and batches from the settings. It applies views with `shaping.py`, and lays out and
   checks held-out data with `held_out.py`.
"""
