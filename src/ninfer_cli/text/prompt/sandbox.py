"""Runs untrusted Jinja, with what transformers offers chat templates and with limits on time and size."""

import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ninfer_cli.base.errors import NinferError

MAX_SOURCE_BYTES = 1 << 20
MAX_LENGTH = 1 << 27
"""The longest output, and the longest string or list that a template may build."""
MAX_INTEGER_BITS = 4096
MAX_SECONDS = 10.0
_MAX_REASON_CHARACTERS = 300
_SIZED = (str, list, tuple)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_READ_ONLY = (str, LoopContext, Namespace)
"""On these types, Jinja's slow checks hide only the names that start with an underscore."""

_deadline: ContextVar[float] = ContextVar("deadline")


class Program:
    """A compiled template. `name` says in errors where it came from."""

    def __init__(self, source: str, name: str) -> None:
        self.name = name
        self.source = source
        if len(source) > MAX_SOURCE_BYTES:
            raise NinferError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
        environment = _Sandbox()
        with self._running("is not a valid Jinja template"):
            tree = _Metering().visit(environment.parse(source))
            self.variables = frozenset(node.name for node in tree.find_all(nodes.Name))
            self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, length = [], 0
        with self._running("cannot render these messages"):
            for piece in self._template.generate(variables):
                length += len(piece)
                _check_length(length)
                pieces.append(piece)
        return "".join(pieces)

    @contextmanager
    def _running(self, failure: str) -> Iterator[None]:
        _deadline.set(time.monotonic() + MAX_SECONDS)
        try:
            yield
        except TemplateSyntaxError as error:
            raise NinferError(f"{self.name} {failure}: line {error.lineno}: {_brief(error)}") from None
        except RecursionError:
            raise NinferError(f"{self.name} {failure}: it is nested too deeply") from None
        except Exception as error:  # A template can raise whatever Python can.
            raise NinferError(f"{self.name} {failure}: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    return " ".join(str(error)[:_MAX_REASON_CHARACTERS].split()) or type(error).__name__


def _check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise TemplateError(f"it ran past the limit of {MAX_SECONDS:g} seconds")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise TemplateError(f"it builds a value past the limit of {MAX_LENGTH:,} characters or items")


def _checked(value: Any) -> Any:
    _check_time()
    if isinstance(value, _SIZED):
        _check_length(len(value))
    return value


def _check_widths(arguments: Iterable[Any]) -> None:
    """A number given to a method or filter may be a width to pad to."""
    for argument in arguments:
        if isinstance(argument, int):
            _check_length(argument)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _limited(function: Callable[..., Any]) -> Callable[..., Any]:
    first_option = 2 if hasattr(function, "jinja_pass_arg") else 1

    @functools.wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        _check_widths((*arguments[first_option:], *named.values()))
        return _checked(function(*arguments, **named))

    return limited


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, this keeps member order and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Metering(NodeTransformer):
    """Sends loops and `~`, for which the sandbox has no hooks, through filters that check the limits."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_checked", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _limited(function) for name, function in filters.items()}
        self.filters.update(_timed=_timed, _checked=_checked)
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern)
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A fast path for `message.role`, which is most of a template's work. Jinja reaches it by an exception."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in _READ_ONLY:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _check_time()
        if isinstance(getattr(function, "__self__", None), str | int):
            _check_widths((*arguments, *named.values()))
        return _checked(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise TemplateError(f"it computes a number past the limit of {MAX_INTEGER_BITS} bits")
        elif operator == "*":
            items, count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(items, _SIZED) and isinstance(count, int):
                _check_length(len(items) * count)
        return _checked(super().call_binop(context, operator, left, right))
