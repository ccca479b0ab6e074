"""The forms in which models write tool calls. Each module recognises, reads, enforces and writes a family's calls."""

from collections.abc import Container

from ninfer_cli.text.forms.deepseek import Deepseek, DeepseekFenced
from ninfer_cli.text.forms.form import CallForm
from ninfer_cli.text.forms.gemma import Gemma
from ninfer_cli.text.forms.glm import Glm
from ninfer_cli.text.forms.harmony import Harmony
from ninfer_cli.text.forms.llama3 import Llama3
from ninfer_cli.text.forms.mistral import MistralArray, MistralNamed
from ninfer_cli.text.forms.qwen import Qwen
from ninfer_cli.text.output.syntax import Syntax

FORMS: list[CallForm] = [
    Gemma(),
    Harmony(),
    Glm(),
    DeepseekFenced(),
    Deepseek(),
    MistralNamed(),
    MistralArray(),
    Llama3(),
    Qwen(),
]
"""The first that recognises a model is its form."""


def form_of(syntax: Syntax) -> CallForm:
    return next(form for form in FORMS if form.name == syntax.call_form)


def choose_syntax(template: str, tokens: Container[str], default: Syntax) -> Syntax:
    """The syntax that a chat template's source and the added `tokens` show, or else `default`, the family's."""
    return next(filter(None, (form.recognise(template, tokens, default) for form in FORMS)), default)
