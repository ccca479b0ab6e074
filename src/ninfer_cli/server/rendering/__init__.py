"""Typesets formulas and highlights code for the web page."""
