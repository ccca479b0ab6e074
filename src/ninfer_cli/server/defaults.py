"""A request beats the server's flags, and those beat the presets."""

from collections.abc import Mapping
from typing import Any

from ninfer_cli.engine.request.settings import NO_EFFORT, Settings


def settings_for(request: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """Both mappings hold fields of `Settings`, in which None is no opinion."""
    asked, flagged = _given(request), _given(defaults)
    fields = flagged | asked
    fields["template_variables"] = {**flagged.get("template_variables", {}), **asked.get("template_variables", {})}
    fields["greedy"] = bool(flagged.get("greedy") or asked.get("greedy"))

    fields["thinking"] = next((wish for wish in (_thinks(asked), _thinks(flagged)) if wish is not None), True)
    if not fields["thinking"] or fields.get("reasoning_effort") == NO_EFFORT:
        fields.pop("reasoning_effort", None)
    if not fields["thinking"]:
        fields.pop("thinking_budget", None)
    return Settings(**fields)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _thinks(fields: Mapping[str, Any]) -> bool | None:
    if fields.get("thinking") is False or fields.get("reasoning_effort") == NO_EFFORT:
        return False
    return True if fields.keys() & {"thinking", "reasoning_effort", "thinking_budget"} else None
