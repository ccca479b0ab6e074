"""Grammars that clients write: regular expressions, choices, GBNF and Lark."""
