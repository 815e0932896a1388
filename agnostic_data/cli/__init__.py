"""The `agnostic-data` command.

Start reading at main.py, which registers the commands. options.py turns the options that they share into a config, so
every command reads its data as `load_config` does. inspect.py and stats.py then ask the package `inspect` for a report.
"""
