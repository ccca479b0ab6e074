"""Messages of a tool loop, and histories in any order."""

from hypothesis import strategies as st

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Counts.", "parameters": PARAMETERS}}]


def said(role, content):
    return {"role": role, "content": content}


def calling(*ids):
    calls = [
        {"id": id, "type": "function", "function": {"name": "f", "arguments": {"n": n}}} for n, id in enumerate(ids)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def shown_words(history):
    return [message["content"] for message in history if message["content"]]


def _numbered(messages):
    """Each content is made unique. An answer gets a result after it if a call comes next, or the two would merge."""
    history = []
    for at, message in enumerate(messages):
        if "tool_calls" in message and history and history[-1]["role"] == "assistant":
            history.append(result(None, f"gap{at}."))
        history.append(message | {"content": message["content"] and f"word{at}."})
    return history


_IDS = st.sampled_from([None, "", "call_1", "a1B2c3D4e"])
_MESSAGES = st.one_of(
    st.builds(said, st.sampled_from(["system", "user", "assistant"]), st.sampled_from(["text", "text", ""])),
    st.lists(_IDS, min_size=1, max_size=3).map(lambda ids: calling(*ids)),
    st.builds(result, _IDS, st.just("text")),
)
HISTORIES = st.lists(_MESSAGES, min_size=1, max_size=7).map(_numbered)
