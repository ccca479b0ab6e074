"""A command's help: its examples, and its options under headings."""

import re
from dataclasses import dataclass
from typing import Any

from typer.core import TyperArgument, TyperCommand


@dataclass(frozen=True)
class Heading:
    """A heading in the help of a command that has `flag_groups`.

    A group of flags has one as its attribute `heading`, and a single flag as the last item of its `Annotated`.
    Headings are listed in the order of their first flags.
    """

    title: str


EVERYDAY = Heading("Options")
"""The first heading, which also takes every flag that has none."""
GENERAL = Heading("General")
"""The last heading."""
REASONING = Heading("Reasoning and the chat template")
SAMPLING = Heading("Sampling")


class HelpfulCommand(TyperCommand):
    """Shows its `epilog` as examples, one to a line, before its options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if examples := (self.epilog or "").strip().splitlines():
            with formatter.section("Examples" if examples[1:] else "Example"):
                formatter.write("".join(f"  {line}\n" for line in examples))  # Not wrapped, so that it can be copied.
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], EVERYDAY.title: []}
        has_headings = any(getattr(each, "rich_help_panel", None) for each in self.params)
        for each in self.get_params(ctx):
            if (record := each.get_help_record(ctx)) is None:
                continue
            if isinstance(each, TyperArgument):
                sections["Arguments"].append((each.metavar or record[0], record[1]))
                continue
            default = GENERAL if has_headings and each not in self.params else EVERYDAY
            spellings = re.sub(r"--([\w-]+) / --no-\1$", r"--[no-]\1", record[0])
            title = getattr(each, "rich_help_panel", None) or default.title
            sections.setdefault(title, []).append((spellings, record[1]))
        sections[GENERAL.title] = sections.pop(GENERAL.title, [])
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=26)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """The examples have been written already."""
