"""Bytes to records: finding files, decoding them and reading each format."""
