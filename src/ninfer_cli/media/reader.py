"""Reads a prompt's attachments, and puts their images into it."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

from ninfer_cli.base.image import PlacedImage
from ninfer_cli.media import limits
from ninfer_cli.media.access import Access
from ninfer_cli.media.cache import ClipCache
from ninfer_cli.media.clips import Clip, ClipShape, PlannedClip, plan_image, plan_video
from ninfer_cli.media.errors import BudgetError, MediaError
from ninfer_cli.media.placeholders import Placeholders
from ninfer_cli.media.preprocessor import PatchGeometry, read_preprocessor
from ninfer_cli.media.sources import read_source
from ninfer_cli.text.prompt.attachments import Attachment
from ninfer_cli.text.prompt.template import Prompt
from ninfer_cli.text.tokens.tokenizer import Resources, Tokenizer

Content = PlannedClip | Clip | str
"""A `str` is the notice that the model reads in place of an attachment that failed."""
_OVER_LIMIT = (b"", "[Left out: an image or video, to make room for later ones.]")


class MediaReader:
    """A thread-safe reader. `resources` are the vision tower's, and `max_tokens` limits one image or video."""

    def __init__(self, resources: Resources, tokenizer: Tokenizer, geometry: PatchGeometry, max_tokens: int) -> None:
        self._image = read_preprocessor(resources, "image", geometry, max_tokens)
        self._video = read_preprocessor(resources, "video", geometry, max_tokens)
        self._placeholders = Placeholders(tokenizer)
        self._cache = ClipCache()

    def fill(
        self, prompt: Prompt, access: Access, check_length: Callable[[int], None], salt: str | None = None
    ) -> Prompt:
        """Return the prompt with its images. `check_length` gets its token count before anything is decoded.

        Only prompts of one `salt` share decoded files.
        """
        surplus = len(prompt.attachments) - limits.MAX_ITEMS
        if not all(one.optional for one in prompt.attachments[: max(surplus, 0)]):
            raise BudgetError(f"the messages hold more than {limits.MAX_ITEMS} images and videos; send fewer")
        found, budget = self._placeholders.find(prompt), limits.Budget()
        planned = [
            _OVER_LIMIT if at < surplus else self._plan(one, access, budget, salt)
            for at, one in enumerate(prompt.attachments)
        ]
        outlines = [_outline(content) for _, content in planned]
        tokens = sum(outline.tokens for outline in outlines if isinstance(outline, ClipShape))
        if tokens > limits.MAX_TOKENS:
            check_length(len(prompt.token_ids) + tokens)  # Agents compact their history only on that error.
        for at, outline in enumerate(outlines[:-1]):
            if tokens > limits.MAX_TOKENS and prompt.attachments[at].optional and isinstance(outline, ClipShape):
                tokens -= outline.tokens
                planned[at], outlines[at] = _OVER_LIMIT, _OVER_LIMIT[1]
        if tokens > limits.MAX_TOKENS:
            problem = f"the images and video come to {tokens:,} tokens, more than {limits.MAX_TOKENS:,}"
            raise BudgetError(f"{problem}; send fewer, or lower --vision-max-merged")
        check_length(len(self._placeholders.expand(prompt, found, outlines)[0].token_ids))

        clips = [self._decode(one, *plan, budget) for one, plan in zip(prompt.attachments, planned, strict=True)]
        expanded, starts = self._placeholders.expand(prompt, found, list(map(_outline, clips)))
        images = [image for clip in clips if isinstance(clip, Clip) for image in clip.images]
        return replace(expanded, images=tuple(PlacedImage(*each) for each in zip(starts, images, strict=True)))

    def _plan(
        self, attachment: Attachment, access: Access, budget: limits.Budget, salt: str | None
    ) -> tuple[bytes, Content]:
        """Read an attachment, and return its cache key and its content."""
        budget.check_time()
        try:
            data = read_source(attachment.source, access)
            budget.spend(len(data))
            key = repr((attachment.kind, salt)).encode() + hashlib.sha256(data).digest()
            if clip := self._cache.get(key):
                return key, clip
            if attachment.kind == "image":
                return key, plan_image(data, self._image)
            return key, plan_video(data, self._video, budget)
        except MediaError as error:
            return b"", _left_out(attachment, error)

    def _decode(self, attachment: Attachment, key: bytes, content: Content, budget: limits.Budget) -> Clip | str:
        if not isinstance(content, PlannedClip):
            return content
        if clip := self._cache.get(key):  # It came earlier in this prompt, or in another meanwhile.
            return clip
        budget.check_time()
        self._cache.require_memory()
        try:
            clip = Clip(content.outline, tuple(content.decode()))
        except MediaError as error:
            return _left_out(attachment, error)
        self._cache.put(key, clip)
        return clip


def _outline(content: Content) -> ClipShape | str:
    return content if isinstance(content, str) else content.outline


def _left_out(attachment: Attachment, error: MediaError) -> str:
    """Return the notice that replaces an optional attachment, or raise the error for a required one."""
    if attachment.optional:
        return f"[Left out: the {attachment.kind} here cannot be read, as {error}.]"
    located = type(error)(f"cannot use the {attachment.kind} in {attachment.where}: {error}")
    located.where = attachment.where
    raise located from None
