"""Autotuning: chooses each operation's kernel config by timing its candidates in passes over a few layers."""
