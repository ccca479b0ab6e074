"""From messages with images and video to prompts with images."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.media import clips, limits
from ninfer_cli.media.errors import BudgetError, MediaBusyError, MediaError
from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.tokens.length_check import ContextOverflowError
from tests.media.samples import IMAGE, VIDEO, frames_of, frontend, movie, part, pattern, png, text, user
from tests.support.tiny_model import resources
from tests.text.samples import quick

ANSWER = {"role": "assistant", "content": "Yes."}


@pytest.fixture(scope="module")
def reader():
    return frontend()


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of each image that has been decoded."""
    seen, decode = [], clips.decode_image
    monkeypatch.setattr(clips, "decode_image", lambda data: seen.append(data) or decode(data))
    return seen


def prompt_of(reader, *messages, markers=(), **fields):
    return reader.prepare(replace(parse_conversation(messages, markers=markers), **fields), Settings()).prompt


def test_each_image_lies_on_its_own_placeholders(reader):
    prompt = prompt_of(reader, user("a", part(png(1)), part(movie(), "video"), "b", part(png(2, 256, 320))))
    assert f"user\na{IMAGE}{VIDEO}b{IMAGE}<|im_end|>" in prompt.text
    pair = "<|vision_start|>" + "<|video_pad|>" * 6 + "<|vision_end|>"
    expected = prompt.text.replace("<|video_pad|>", f"<0.3 seconds>{pair}<1.4 seconds>{pair}<2.6 seconds>{pair}")
    before, between, after = expected.split("<|image_pad|>")
    expected = before + "<|image_pad|>" * 64 + between + "<|image_pad|>" * 80 + after
    assert prompt.token_ids == reader.tokenizer.encode(expected)
    pads = reader.tokenizer.encode("<|image_pad|><|video_pad|>")
    covered = [at for placed in prompt.images for at in range(placed.start, placed.end)]
    assert covered == [at for at, token_id in enumerate(prompt.token_ids) if token_id in pads]
    assert (frames_of(prompt.images[0].image) == pattern(256, 256, 1)).all()
    assert (frames_of(prompt.images[2].image) == [pattern(64, 96, 12), pattern(64, 96, 17)]).all()


def test_breakpoints_still_start_turns(reader):
    messages = [{"role": "system", "content": "Look."}, user(part(png())), ANSWER, user(part(movie(), "video"), "And?")]
    prompt = prompt_of(reader, *messages, markers=[1])
    [opener] = reader.tokenizer.encode("<|im_start|>")
    turns = [at for at, token_id in enumerate(prompt.token_ids) if token_id == opener]
    assert prompt.breakpoints == (turns[1], turns[2], turns[4])


def test_screenshots_follow_their_results_into_the_order_of_the_calls(reader):
    calls = [{"id": id, "name": "look", "arguments": {}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": [text(id), part(png(ord(id)))]} for id in "ba"]
    prompt = prompt_of(reader, user("Go"), {"role": "assistant", "tool_calls": calls}, *results)
    assert f"<tool_response>\na{IMAGE}\n</tool_response>\n<tool_response>\nb{IMAGE}\n" in prompt.text
    for placed, id in zip(prompt.images, "ab", strict=True):
        assert (frames_of(placed.image) == pattern(256, 256, ord(id))).all()


_TYPED = [IMAGE, VIDEO, "<|image", "_pad|>", "<", "|video_pad|>", "[0]", "<0.3 seconds>"]


@settings(quick, max_examples=50)
@given(st.lists(st.sampled_from([*_TYPED, None]), max_size=6), st.sampled_from(_TYPED))
def test_typed_placeholders_stay_text(reader, pieces, answer):
    parts = [part(png(0, 8, 8)) if piece is None else piece for piece in pieces]
    prompt = prompt_of(reader, user(part(png(0, 8, 8))), {"role": "assistant", "content": answer}, user(*parts))
    count = 1 + pieces.count(None)
    assert list(map(prompt.token_ids.count, reader.tokenizer.encode(IMAGE + "<|video_pad|>"))) == [
        count,
        64 * count,
        count,
        0,
    ]
    assert len(prompt.images) == count


@pytest.mark.parametrize(
    "body",
    [
        "{{ 'user: ' + message.content }}",
        "{{ message.content }}",
        "{% for part in message.content %}{{ part.text }}{% endfor %}",
        "<|video_pad|>",
        "<|image_pad|><|image_pad|>",
    ],
)
def test_a_template_that_loses_an_image_is_refused(tmp_path, body):
    (tmp_path / "template").write_text("{% for message in messages %}" + body + "{% endfor %}")
    with pytest.raises(NinferError, match="give --chat-template one that renders images"):
        prompt_of(frontend(template=tmp_path / "template"), user("<|image", part(png()), "_pad|>"))


def test_images_need_vision_and_a_role_that_may_have_them(reader):
    with pytest.raises(NinferError, match=r"image in messages\[0\].content\[1\] needs --vision"):
        prompt_of(Frontend(resources().get), user("a", part(png())))
    system, reply = ({"role": role, "content": [part(png())]} for role in ("system", "assistant"))
    for messages in ([system, user("a")], [user("a"), reply]):
        with pytest.raises(NinferError, match="only a user or tool message"):
            prompt_of(reader, *messages)
    assert not prompt_of(reader, system, user("a"), reply, user("b")).images


def test_a_large_image_is_scaled_to_its_tokens():
    [placed] = prompt_of(frontend(max_merged=64), user(part(png(0, 300, 1200)))).images
    assert (placed.image.rows, placed.image.columns) == (4, 16)


def test_what_is_sent_again_is_not_decoded_again_while_it_fits(decoded, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 2 * 64 * 6144)
    reader = frontend()
    for seeds in ([1, 1], [1, 2], [1, 3], [1, 2]):
        prompt_of(reader, user(*(part(png(seed)) for seed in seeds)))
    assert decoded == [png(1), png(2), png(3), png(2)]


def test_images_in_use_are_bounded_too(monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 0)
    monkeypatch.setattr(limits, "LIVE_BYTES", 64 * 6144)
    reader = frontend()
    waiting = prompt_of(reader, user(part(png(1))))
    with pytest.raises(MediaBusyError):
        prompt_of(reader, user(part(png(2))))
    del waiting
    assert prompt_of(reader, user(part(png(2)))).images


@pytest.mark.parametrize(
    ("limit", "value", "complaint"),
    [("MAX_ITEMS", 1, "more than 1 images"), ("MAX_TOKENS", 127, "128 tokens"), ("MAX_BYTES", len(png(1)), "MiB")],
)
def test_a_prompt_past_a_limit_is_refused_before_decoding(decoded, monkeypatch, limit, value, complaint):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(BudgetError, match=complaint):
        prompt_of(frontend(), user(part(png(1)), part(png(2))))
    assert not decoded


def test_an_overflow_is_counted_exactly_before_decoding(decoded, reader):
    message = user(part(png(1)), part(movie(), "video"))
    with pytest.raises(ContextOverflowError) as error:
        prompt_of(frontend(), message, context=100)
    assert not decoded
    assert error.value.tokens == len(prompt_of(reader, message).token_ids)


def test_only_equal_salts_share_a_decoded_image(decoded):
    reader, conversation = frontend(), parse_conversation([user(part(png(1)))])
    for salt in ("a", "a", "b"):
        reader.prepare(conversation, Settings(cache_salt=salt))
    assert len(decoded) == 2


@pytest.mark.parametrize(("limit", "value"), [("MAX_ITEMS", 1), ("MAX_TOKENS", 127)])
def test_the_oldest_optional_images_make_room_past_a_limit(reader, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    conversation = parse_conversation([user(part(png(1))), ANSWER, user(part(png(2)))])
    first, second = conversation.attachments
    prompt = reader.prepare(
        replace(conversation, attachments=(replace(first, optional=True), second)), Settings()
    ).prompt
    [placed] = prompt.images
    assert "[Left out: an image or video" in reader.tokenizer.decode(prompt.token_ids[: placed.start])


@pytest.mark.parametrize("broken", [b"nonsense", png(5)[:-500]], ids=["header", "pixels"])
def test_an_optional_image_that_fails_becomes_a_note(reader, broken):
    conversation = parse_conversation([user(part(broken), part(png(1))), ANSWER, user("And?")], markers=[0])
    with pytest.raises(MediaError, match=r"cannot use the image in messages\[0\].content\[0\]: it is"):
        reader.prepare(conversation, Settings())
    optional = tuple(replace(one, optional=True) for one in conversation.attachments)
    prompt = reader.prepare(replace(conversation, attachments=optional), Settings()).prompt
    [placed] = prompt.images
    before = reader.tokenizer.decode(prompt.token_ids[: placed.start])
    assert before.startswith("<|im_start|>user\n[Left out: the image here cannot be read, as it is ")
    assert before.endswith(".]<|vision_start|>")
    assert reader.tokenizer.decode(prompt.token_ids[prompt.breakpoints[0] :]).startswith("<|im_start|>assistant\nYes.")
