"""Lengths in, plan out: which pieces of which documents go in which row. No token is read here."""
