"""Chooses each operation's schedule by timing its candidates in place, in passes over a few layers of a model."""
