"""`python -m ninfer_cli` is the `ninfer` command."""

from ninfer_cli.cli import main

main()
