"""OpenAI's `tools` and `tool_choice`. A function's members stand under `function`, or beside `type`."""

from ninfer_cli.server.api.common.fields import Json, invalid

_CHOICES = 'must be "none", "auto", "required", a function or allowed_tools'


def function_tools(tools: list[Json]) -> list[Json]:
    """The function tools, in the shape that templates print. Hosted tools are left out: nothing here could run them."""
    functions = []
    for index, tool in enumerate(tools):
        kind = tool.get("type") or "function"
        if kind == "custom" or not isinstance(kind, str):
            raise invalid(f"tools[{index}].type", 'must be "function"; declare a function with one string parameter')
        if kind == "function":
            _name(tool, f"tools[{index}]")
            members = tool.get("function", tool)
            function = {key: value for key, value in members.items() if value is not None and key != "type"}
            if not isinstance(function.get("parameters", {}), dict):
                raise invalid(f"tools[{index}].function.parameters", "must be a JSON schema object")
            functions.append({"type": "function", "function": function})
    return functions


def choose_tools(tools: list[Json], choice: str | Json) -> tuple[list[Json], Json]:
    """The function tools to offer, and keywords for `Settings`."""
    name, declared = None, {tool["function"]["name"] for tool in tools}
    if isinstance(choice, str):
        mode = choice
    elif choice.get("type") == "allowed_tools":
        mode, allowed = _allowed(choice.get("allowed_tools", choice), tools)
        if mode == "required" and len(allowed) == 1:  # The prompt stays as it was, and so does its cached prefix.
            name = allowed.pop()
        else:
            tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    elif choice.get("type", "function") == "function":
        mode, name = "required", _name(choice, "tool_choice")
        _check_declared({name}, tools)
    else:
        raise invalid("tool_choice", _CHOICES)
    if mode == "any":
        mode = "required"
    if mode not in ("none", "auto", "required"):
        raise invalid("tool_choice", _CHOICES)
    if mode == "required" and not tools:
        raise invalid("tool_choice", "requires a call, but there is no function in tools")
    forbidden = frozenset(declared - {tool["function"]["name"] for tool in tools})
    return tools, {"parse_tools": bool(tools), "tool_choice": mode, "tool_name": name, "forbidden_tools": forbidden}


def _allowed(given: object, tools: list[Json]) -> tuple[str, set[str]]:
    where = "tool_choice.allowed_tools"
    if not isinstance(given, dict) or not isinstance(given.get("tools"), list):
        raise invalid(where, "must be an object with mode and tools")
    mode = given.get("mode") or "auto"
    if mode not in ("auto", "required"):
        raise invalid(f"{where}.mode", 'must be "auto" or "required"')
    names = {
        _name(tool, f"{where}.tools[{index}]")
        for index, tool in enumerate(given["tools"])
        if not isinstance(tool, dict) or tool.get("type", "function") == "function"
    }
    _check_declared(names, tools)
    return mode, names


def _name(tool: object, where: str) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not name:
        raise invalid(f"{where}.function.name", "must be a function's name")
    return name


def _check_declared(names: set[str], tools: list[Json]) -> None:
    if missing := names - {tool["function"]["name"] for tool in tools}:
        raise invalid("tool_choice", f"names {min(missing)[:64]!r}, which is not among the functions in tools")
