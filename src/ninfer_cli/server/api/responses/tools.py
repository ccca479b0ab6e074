"""The model knows only functions. Namespaces, freeform tools and tool search become functions, and calls turn back."""

import logging
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ninfer_cli.server.api.common.fields import invalid
from ninfer_cli.server.api.common.transcript import PARAGRAPH, Function, function_of
from ninfer_cli.server.api.responses import items
from ninfer_cli.text.grammar.notations.grammar import MAX_SOURCE_CHARACTERS, Grammar
from ninfer_cli.text.grammar.schemas import GrammarError, Schema

SEARCH = "tool_search"
INPUT = "input"
"""A freeform tool's one parameter."""

_TRAINED_TOOLS = ("apply_patch", "computer", "computer_use_preview", "local_shell", "shell")
"""Tool types that the client runs, but whose schemas only OpenAI's models know."""

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class CallTarget:
    """What the client is told when the model calls a function."""

    item_type: str
    name: str
    namespace: str = ""
    format: items.InputFormat | None = None
    """A freeform tool's format."""


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """A request's tools, and those that its history has loaded, by the names that the model sees."""

    def __init__(self, tools: list[items.ToolSpec]) -> None:
        self.listed: dict[str, Function] = {}
        self.unlisted: dict[str, Function] = {}
        self.targets: dict[str, CallTarget] = {}
        self.enforced: set[str] = set()
        """The definitions of the grammars that calls are held to, once `choose` has been called."""
        loadable = any(isinstance(tool, items.ToolSearch) and tool.execution == "client" for tool in tools)
        for index, tool in enumerate(tools):
            if tool.type in _TRAINED_TOOLS:
                problem = f"has the type {tool.type}, which this model does not know; declare it as a function"
                raise invalid(f"tools[{index}]", problem)
            for function, target, deferred in _functions(tool):
                name = function["name"]
                if name in self.targets:
                    raise invalid(f"tools[{index}]", f"repeats the name {name[:64]!r}")
                self.targets[name] = target
                (self.unlisted if deferred and loadable else self.listed)[name] = function

    def load(self, tools: list[items.ToolSpec], *, listed: bool) -> list[Function]:
        functions = []
        for tool in tools:
            for function, target, _ in _functions(tool):
                if (name := function["name"]) not in self.listed:
                    self.targets[name] = target
                    self.unlisted.pop(name, None)
                    (self.listed if listed else self.unlisted)[name] = function
                functions.append(function)
        return functions

    def choose(self, choice: str | dict[str, Any]) -> dict[str, Any]:
        """Keywords for `Settings`. Tools that `allowed_tools` leaves out are dropped."""
        mode, forced = choice, None
        if isinstance(choice, dict):
            allowed = choice.get("tools") if choice.get("type") == "allowed_tools" else [choice]
            if not isinstance(allowed, list) or not all(isinstance(tool, dict) for tool in allowed):
                raise invalid("tool_choice.tools", "must be an array of objects")
            mode = (choice.get("mode") or "auto") if choice.get("type") == "allowed_tools" else "required"
            names = self._named(allowed)
            if mode == "required" and len(names) == 1:  # The prompt stays as it was, and so does its cached prefix.
                forced = names.pop()
            else:
                self.listed = {name: function for name, function in self.listed.items() if name in names}
                self.unlisted = {name: function for name, function in self.unlisted.items() if name in names}
        if mode not in ("none", "auto", "required"):
            raise invalid("tool_choice", 'must be "none", "auto", "required", a tool or allowed_tools')
        if mode == "required" and not (self.listed or self.unlisted):
            raise invalid("tool_choice", "requires a call, but to no function or custom tool; hosted ones do not run")
        return {
            "parse_tools": bool(self.listed or self.unlisted),
            "tool_choice": mode,
            "tool_name": forced,
            "tool_schemas": self._input_schemas(),
            "forbidden_tools": frozenset(self.targets.keys() - self.listed.keys() - self.unlisted.keys()),
        }

    def _input_schemas(self) -> dict[str, Schema]:
        """Freeform tools are held to their grammars as strings with a `pattern`, which every form of call can do."""
        formats = {name: self.targets[name].format for name in self.listed | self.unlisted}
        grammars = {name: one for name, one in formats.items() if one is not None and one.type == "grammar"}
        if sum(len(one.definition) for one in grammars.values()) > MAX_SOURCE_CHARACTERS:
            raise invalid("tools", f"may have grammars of at most {MAX_SOURCE_CHARACTERS:,} characters in all")
        regexes, room = {}, MAX_SOURCE_CHARACTERS
        for name, wanted in grammars.items():
            regex = wanted.definition if wanted.syntax == "regex" else _lark_as_regex(name, wanted.definition, room)
            if regex is not None:
                regexes[name], room = regex, room - len(regex)
                self.enforced.add(wanted.definition)
        return {name: _parameters({"type": "string", "pattern": f"^(?:{regex})$"}) for name, regex in regexes.items()}

    def _named(self, references: list[dict[str, Any]]) -> set[str]:
        """A tool in a namespace may go by its own name, unless a tool outside has it."""
        names = {target.name: name for name, target in self.targets.items()} | {name: name for name in self.targets}
        found = set()
        for reference in references:
            if reference.get("type") in ("function", "custom"):
                name = flat_name(str(reference.get("namespace") or ""), str(reference.get("name")))
                if name not in names:
                    raise invalid("tool_choice", f"names {name[:64]!r}, which is not among the tools")
                found.add(names[name])
        return found


def in_force(sent: list[dict[str, Any]], enforced: Container[str]) -> list[dict[str, Any]]:
    """The tools that a response echoes, less the ignored ones and any grammar that is not enforced."""
    tools = []
    for tool in sent:
        if tool["type"] == "namespace":
            members = [member for member in tool["tools"] if member["type"] in ("function", "custom")]
            tools.append(tool | {"tools": in_force(members, enforced)})
        elif tool["type"] == "custom" and (tool.get("format") or {}).get("definition") not in enforced:
            tools.append(tool | {"format": {"type": "text"}})
        elif tool["type"] in ("function", "custom") or (tool["type"], tool.get("execution")) == (SEARCH, "client"):
            tools.append(tool)
    return tools


def _functions(tool: items.ToolSpec, namespace: str = "") -> list[tuple[Function, CallTarget, bool]]:
    """A tool's functions, each with its target and whether it is deferred. A hosted tool has none."""
    match tool:
        case items.Namespace():
            members = [entry for member in tool.tools for entry in _functions(member, tool.name)]
            for function, _, _ in members[:1]:
                function["description"] = f"{tool.description}{PARAGRAPH}{function['description']}".strip()
            return members
        case items.FunctionTool():
            function = function_of(
                flat_name(namespace, tool.name), tool.description, tool.parameters, strict=tool.strict
            )
            return [(function, CallTarget("function_call", tool.name, namespace), tool.defer_loading)]
        case items.CustomTool():
            function = _freeform(flat_name(namespace, tool.name), tool)
            return [(function, CallTarget("custom_tool_call", tool.name, namespace, tool.format), tool.defer_loading)]
        case items.ToolSearch(execution="client"):
            function = function_of(SEARCH, tool.description, tool.parameters)
            return [(function, CallTarget("tool_search_call", SEARCH), False)]
    return []


def _freeform(name: str, tool: items.CustomTool) -> Function:
    text, wanted = {"type": "string", "description": "The tool's whole input, as raw text."}, tool.format
    if wanted.type == "grammar" and wanted.syntax == "regex":
        text["pattern"] = f"^(?:{wanted.definition})$"
    elif wanted.type == "grammar":
        text["description"] += f" It must match this Lark grammar:\n{wanted.definition}"
    return function_of(name, tool.description, _parameters(text))


def _parameters(text: Schema) -> Schema:
    return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}


def _lark_as_regex(name: str, definition: str, room: int) -> str | None:
    """A grammar that cannot be enforced is still shown, since refusing it would stop an agent's every request."""
    try:
        regex = Grammar("lark", definition).as_regex() if room > 0 else None
    except GrammarError as error:
        _warn_once(name, str(error))
        return None
    if regex is None or len(regex) > room:
        _warn_once(name, "it is recursive or too large")
        return None
    return regex


@lru_cache(maxsize=256)
def _warn_once(name: str, reason: str) -> None:
    log.warning("the model is shown the grammar of the tool %r, but is not held to it: %s", name, reason)
