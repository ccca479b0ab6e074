import json

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.prompt.template import read_template

SOURCE = '{{ "<" + word }}\n>'
NAMED = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": SOURCE}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", SOURCE),
        ("chat_template.json", json.dumps({"chat_template": SOURCE})),
        ("tokenizer_config.json", json.dumps({"tokens": "x" * (2 << 20), "chat_template": NAMED})),
    ],
    ids=["jinja", "json", "large"],
)
def test_a_template_is_read_from_each_file_that_it_is_published_in(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_template(tmp_path / name).render({"word": "a"}) == "<a\n>"


def test_jinja_that_writes_json_stays_jinja(tmp_path):
    (tmp_path / "t.jinja").write_text('{"word": "{{ word }}"}')
    assert read_template(tmp_path / "t.jinja").render({"word": "a"}) == '{"word": "a"}'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("{}", "chat_template.jinja"), ("[]", "chat_template.jinja"), ('{"chat_template": "a",}', "not valid JSON")],
)
def test_json_without_a_template_is_refused(tmp_path, text, complaint):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(NinferError, match=complaint):
        read_template(tmp_path / "t.json")
