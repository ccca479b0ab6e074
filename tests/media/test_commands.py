"""Images and video through `Engine`, `ninfer run` and the chat, on the reference backend."""

import json
import sys
from contextlib import nullcontext
from ipaddress import ip_network
from pathlib import Path
from types import SimpleNamespace

import pytest

from ninfer_cli import Engine, NinferError
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.cli.app import dispatch
from ninfer_cli.cli.commands import serve_process
from ninfer_cli.media import sources
from ninfer_cli.media.access import DATA_ONLY, Access
from tests.media.samples import movie, part, png, user
from tests.support.tiny_model import tiny_model

FLAGS = "--backend cpu --max-context 512 --max-new 4 --greedy --no-thinking --print-token-ids"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    write_artifact(tiny_model(vision=True), folder / "model.ninfer")
    (folder / "a cat.png").write_bytes(png(1, 512, 512))
    (folder / "walk.mkv").write_bytes(movie())
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder / "model.ninfer", "cpu", max_context=512, vision=True, vision_max_merged=64) as engine:
        yield engine


def answer(engine, *parts, **options):
    generation = engine.generate([user(*parts)], max_new=4, greedy=True, thinking=False, **options)
    generation.read()
    return generation.token_ids


def type_in(monkeypatch, messages):
    """Give a chat these messages in place of its editor."""
    messages = iter(messages)
    editor = SimpleNamespace(read=lambda draft, label: next(messages, None))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("ninfer_cli.cli.terminal.chat.loop.open_editor", lambda *_: nullcontext(editor))


def run(arguments, capsys):
    dispatch("ninfer", ["model.ninfer", *FLAGS.split(), *arguments.split()])
    return capsys.readouterr().err


def test_the_engine_s_answer_follows_the_pixels_and_not_the_source(engine, folder):
    cat = answer(engine, {"type": "image", "image": folder / "a cat.png"})
    assert answer(engine, part(png(1, 512, 512))) == cat
    assert any(answer(engine, part(png(seed, 512, 512))) != cat for seed in (2, 3, 4))
    with pytest.raises(NinferError, match="more than the context of 512"):
        answer(engine, *[part(png())] * 8)


def test_the_engine_reads_no_path_or_url_in_a_string_unless_the_caller_allows_it(engine, folder, monkeypatch):
    fetched, cat = [], folder / "a cat.png"
    monkeypatch.setattr(sources, "fetch", lambda url, access: fetched.append(url) or cat.read_bytes())
    expected = answer(engine, part(cat.read_bytes()))
    for source in (str(cat), cat.as_uri(), "https://images.test/cat.png"):
        named = {"type": "image_url", "image_url": {"url": source}}
        with pytest.raises(NinferError, match=r"pathlib\.Path.*trust_media_sources=True"):
            answer(engine, named)
        assert fetched == []
        assert answer(engine, named, trust_media_sources=True) == expected


def test_a_path_object_grants_that_file_alone(engine, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("data:cat").write_bytes(png())
    granted = {"type": "image_url", "image_url": {"url": Path("data:cat")}}
    assert answer(engine, granted) == answer(engine, part(png()))
    assert granted["image_url"]["url"] == Path("data:cat")
    with pytest.raises(NinferError, match=r"content\[1\].*trust_media_sources"):
        answer(engine, granted, {"type": "image", "image": str(folder / "a cat.png")})
    with pytest.raises(NinferError, match="Path"):
        answer(engine, {"type": "text", "text": Path("data:cat")})


def test_a_messages_file_and_a_chat_name_files(engine, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    message = user({"type": "image", "image": "a cat.png"}, part("walk.mkv", "video"), "What?")
    expected = "generated ids " + " ".join(map(str, answer(engine, *message["content"], trust_media_sources=True)))
    (folder / "messages.json").write_text(json.dumps([message]))
    assert expected in run("--messages messages.json --vision --vision-max-merged 64", capsys)
    with pytest.raises(NinferError, match="needs --vision"):
        run("--messages messages.json", capsys)

    type_in(monkeypatch, ["/image absent.png", "/image 'a cat.png'", "/video walk.mkv", "What?"])
    log = run("--vision --vision-max-merged 64", capsys)
    assert "cannot read absent.png" in log
    assert expected in log


def test_a_chat_goes_on_after_an_image_s_file_has_gone(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    (image := tmp_path / "cat.png").write_bytes((folder / "a cat.png").read_bytes())

    def messages():
        yield from (f"/image {image}", "What?")
        image.unlink()
        yield "And?"

    type_in(monkeypatch, messages())
    assert run("--vision --vision-max-merged 64 --no-thinking", capsys).count("generated ids") == 2


@pytest.mark.parametrize(
    ("flags", "typed", "complaint"), [("", "/image cat.png", "needs --vision"), ("--vision", "/video ", "give a file")]
)
def test_a_chat_does_not_answer_a_command_that_it_cannot_obey(folder, monkeypatch, capsys, flags, typed, complaint):
    monkeypatch.chdir(folder)
    type_in(monkeypatch, [typed, "Hello"])
    log = run(flags, capsys)
    assert (complaint in log, log.count("generated ids")) == (True, 1)


def test_the_command_line_can_turn_off_the_urls_of_a_config_file(monkeypatch, tmp_path):
    served, config = [], tmp_path / "server.conf"
    monkeypatch.setattr(serve_process, "serve", lambda setup: served.append(setup.options))
    config.write_text("allow-media-urls = true\nallow-media-network = 10.0.0.0/8")
    dispatch("ninfer-serve", ["model.ninfer", "--config", str(config), "--no-allow-media-urls"])
    assert served[0].media == DATA_ONLY


def test_the_server_s_flags(monkeypatch):
    served = []
    monkeypatch.setattr(serve_process, "serve", lambda setup: served.append(setup.options))
    listed = "--allow-media-urls --allow-media-network 10.0.0.0/8 --allow-media-network fd00::1"
    for flags in ("", "--vision", f"--vision --max-request-mib 9 {listed}"):
        dispatch("ninfer-serve", ["model.ninfer", *flags.split()])
    access = Access(urls=True, networks=(ip_network("10.0.0.0/8"), ip_network("fd00::1/128")))
    assert [(one.max_request_mib, one.media) for one in served] == [(32, DATA_ONLY), (128, DATA_ONLY), (9, access)]
    for flags, complaint in ((listed.partition(" ")[2], "needs --allow-media-urls"), (f"{listed}x", "give one such")):
        with pytest.raises(NinferError, match=complaint):
            dispatch("ninfer-serve", ["model.ninfer", "--vision", *flags.split()])
