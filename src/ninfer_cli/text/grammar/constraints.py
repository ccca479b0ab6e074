"""What a request demands of a turn's output."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.grammar.schemas import Schema
from ninfer_cli.text.tools.calls import Tool


@dataclass(frozen=True)
class Constraints:
    schema: Schema | None = None
    """The schema of an answer that is not a tool call."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    one_call: bool = False
    xml: bool = True
    in_reasoning: bool = False
    needs_marker: bool = False
    """Whether only its opening marker tells a call from an answer that fits `schema`."""
    grammar: Grammar | None = None
    """The grammar of the answer. It excludes a schema and tools."""

    @property
    def allows_text(self) -> bool:
        return self.schema is None and self.grammar is None and not self.must_call

    @property
    def active(self) -> bool:
        return not self.allows_text or any(tool.strict for tool in self.tools.values())

    @property
    def enforced(self) -> frozenset[str]:
        """The tools whose calls the grammar constrains. One strict tool does not constrain the others."""
        return frozenset(name for name, tool in self.tools.items() if tool.strict or not self.allows_text)
