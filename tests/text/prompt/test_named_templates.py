"""A model's template named `tool_use` serves requests with tools, wherever its files keep it."""

import json

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.prompt.messages import parse_conversation
from tests.artifact.gguf.models import write_gguf
from tests.support.checkpoints import LLAMA, write_checkpoint
from tests.support.real_text import real_template
from tests.text.prompt.histories import TOOLS, calling, result, said
from tests.text.samples import resources

DEFAULT = "{% for m in messages %}{{ m.content }}{% endfor %}."
TOOL_USE = "{% for tool in tools %}{{ tool.function.name + tool.function.parameters.type }}{% endfor %}[TOOL_CALLS]"
NAMED = [{"name": "tool_use", "template": TOOL_USE}, {"name": "default", "template": DEFAULT}]


def prompt(frontend, tools=TOOLS, history=None):
    return frontend.prepare(parse_conversation(history or [said("user", "Hi")], tools), Settings()).prompt.text


def listing(tool_use, file=None):
    config = json.loads(resources()["tokenizer_config.json"]) | {"bos_token": "<|endoftext|>"}
    config["chat_template"] = [NAMED[0] | {"template": tool_use}, NAMED[1]]
    return Frontend((resources(tokenizer_config=config) | {"chat_template.jinja": file}).get)


@pytest.mark.parametrize("place", ["gguf", "config", "folder"])
def test_each_place_that_it_is_published_in(ninfer, tmp_path, place):
    source = tmp_path / "source"
    if place == "gguf":
        stated = {"tokenizer.chat_template": DEFAULT, "tokenizer.chat_template.tool_use": TOOL_USE}
        source = write_gguf(tmp_path / "a.gguf", "llama", stated)
    else:
        write_checkpoint(source, LLAMA)
        (source / "chat_template.jinja").write_text(DEFAULT)
    if place == "config":
        config = json.loads((source / "tokenizer_config.json").read_text()) | {"chat_template": NAMED}
        (source / "tokenizer_config.json").write_text(json.dumps(config))
        (source / "chat_template.jinja").unlink()
    elif place == "folder":
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates" / "tool_use.jinja").write_text(TOOL_USE)
    ninfer.succeeds("convert", source, tmp_path / "a.ninfer")
    with Artifact.open(tmp_path / "a.ninfer") as artifact:
        frontend = Frontend(artifact.resource)
        assert (prompt(frontend, None), prompt(frontend)) == ("Hi.", "fobject[TOOL_CALLS]")
    assert frontend.tokenizer.syntax.call_form == "mistral-array"


@pytest.mark.parametrize(
    ("tool_use", "file"),
    [
        ("{% if", None),
        ("No tools.", None),
        (TOOL_USE + "{{ 1 / (tools[0].function.name != 'f') }}", None),
        (TOOL_USE, DEFAULT.encode() + b"!"),
    ],
    ids=["invalid", "without tools", "fails on these", "replaced"],
)
def test_otherwise_the_default_lists_the_tools(tool_use, file):
    assert prompt(listing(tool_use, file)).startswith("You can call these tools")


@pytest.mark.llama_cpp
def test_a_tool_loop_of_hermes_renders_as_in_transformers():
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    template = real_template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    frontend, history = listing(template), [said("user", "Hi"), calling("a", "b"), result("a", "1"), result("b", "2")]
    variables = {"add_generation_prompt": True, **frontend.tokenizer.named_tokens}
    assert [prompt(frontend, TOOLS, history)] == render([history], TOOLS, chat_template=template, **variables)[0]
    assert "ping" in prompt(frontend, [{"name": "ping"}])
