"""A scripted model behind a real frontend and runtime."""

import json
import random
import zlib
from functools import cache

from ninfer_cli.artifact.synthetic.text import SPARE_ROWS
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.reply import Reply
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.model.families.qwen35 import QWEN35_PRESETS
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from ninfer_cli.text.prompt.messages import from_prompt
from tests.support import far_text, near_families
from tests.support.random_models import random_artifact
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_model import TEMPLATE
from tests.text.samples import CONFIG, VOCABULARY, resources, without_stops

END = "<|im_end|>"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "code": {"type": ["string", "null"], "pattern": "^[A-Z]{2}/\\d$"},
        "day": {"type": "string", "format": "date"},
        "size": {"type": "integer", "minimum": 1, "maximum": 99},
        "kind": {"enum": ["1", "true", 2, None]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "tag": {"$ref": "#/$defs/tag"},
    },
    "required": ["size", "name"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"type": "boolean"}, {"const": "<|im_end|>"}]}},
}
WRITE = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}, "required": ["path"]}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("write", WRITE), tool("ping")]


def respelled(text, syntax):
    """The text with the markers of `syntax` in place of Qwen's."""
    for name in ("think_open", "think_close", "call_open", "call_close", "result_open", "result_close"):
        text = text.replace(getattr(DEFAULT_SYNTAX, name), getattr(syntax, name))
    return text


class Wanderer(ScriptedBackend):
    """After its script it samples any allowed token, by its seed."""

    wanders = False

    def _sample(self, slot, tokens, mask):
        if self.wanders and mask is not None:
            allowed = int.from_bytes(mask.tobytes(), "little")
            luck = random.Random(zlib.crc32(f"{slot.sampling.seed} {len(tokens) - 1}".encode()))
            self.filler = luck.choice([token for token in range(allowed.bit_length()) if allowed >> token & 1])
        return super()._sample(slot, tokens, mask)


class Model:
    def __init__(self, tags, xml, stop_tokens, opens=True, syntax=DEFAULT_SYNTAX):
        template = TEMPLATE if xml else TEMPLATE.replace("<function=", "<function-")
        if not opens:  # As Qwen3's template does, leave the opening tag to the model.
            template = template.replace(r"assistant\n<think>\n'", r"assistant\n'")
            template = template.replace(r"{{- '\n</think>", r"{{- '<think>\n\n</think>")
        files = resources() | {"chat_template.jinja": template.encode()}
        config = json.loads(files["tokenizer_config.json"])
        for token_id, tag in enumerate(
            ("<tool_call>", "</tool_call>") * (tags != "plain text"), VOCABULARY - SPARE_ROWS
        ):
            config["added_tokens_decoder"][str(token_id)] = {"content": tag, "special": tags == "special"}
        files["tokenizer_config.json"] = json.dumps(config).encode()
        if not stop_tokens:
            files = without_stops(files)
        files = {name: respelled(data.decode(), syntax).encode() for name, data in files.items()}
        self._start(files, syntax)

    def _start(self, files, syntax):
        self.frontend = Frontend(files.get, presets=QWEN35_PRESETS, syntax=syntax)
        self.tokenizer = self.frontend.tokenizer
        options = RuntimeOptions(max_context=2048, kv_headroom_mib=0, prefix_cache=True, host_cache_mib=0)
        self.artifact = random_artifact(CONFIG, "bf16")
        self.runtime = Runtime(self.artifact, options, self.tokenizer.tokenizer_size, make_backend=Wanderer)

    def prepare(self, tools=None, **settings):
        return self.frontend.prepare(from_prompt("Hi", tools), Settings(**{"parse_tools": True, **settings}))

    def answer(self, script, tools=None, *, wanders=False, **settings):
        return self.run(self.prepare(tools, **{"thinking": False, "max_new": 400, **settings}), script, wanders)

    def run(self, request, script, wanders=False):
        self.runtime.backend.script = lambda prompt: (
            self.tokenizer.encode(script) if isinstance(script, str) else script
        )
        self.runtime.backend.wanders, self.runtime.backend.filler = wanders, 0
        reply, pieces = Reply(self.runtime, request), []
        while reply.finish_reason is None:
            for _, token_id in self.runtime.step():
                pieces += reply.take(token_id)
        return Outcome(reply, pieces)


class NearModel(Model):
    def __init__(self, family):
        self._start(near_families.resources(family), DEFAULT_SYNTAX)


class FarModel(Model):
    def __init__(self, form, real=False):
        self.form = form
        self._start(far_text.resources(form, real), DEFAULT_SYNTAX)

    def turn(self, request, thought=None, text="", calls=()):
        return self.run(request, far_text.written(self.form, request.prompt.text, thought, text, calls))


class Outcome:
    def __init__(self, reply, pieces):
        self.reply, self.pieces, self.reason = reply, pieces, reply.finish_reason
        self.reasoning = "".join(piece.reasoning for piece in pieces)
        self.text = "".join(piece.text for piece in pieces)
        deltas = [delta for piece in pieces for delta in piece.calls]
        names = [delta.name for delta in deltas if delta.name]
        self.calls = [
            (names[done.index], json.loads("".join(delta.arguments for delta in deltas if delta.index == done.index)))
            for done in deltas
            if done.done
        ]


@cache
def model(tags="added", xml=True, stop_tokens=True, opens=True, syntax=DEFAULT_SYNTAX):
    return Model(tags, xml, stop_tokens, opens, syntax)


near_model = cache(NearModel)
far_model = cache(FarModel)
