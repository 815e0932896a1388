"""The `agnostic-data` command."""
