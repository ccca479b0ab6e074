"""The `.ninfer` container: its files and its JSON directory."""
