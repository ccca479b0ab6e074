"""Expands the one placeholder that a template writes for an image or a video to one for each vision token."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from ninfer_cli.base.errors import NinferError
from ninfer_cli.media.clips import ClipShape
from ninfer_cli.text.prompt.template import NO_MEDIA_ADVICE, Prompt
from ninfer_cli.text.tokens.tokenizer import Tokenizer


class Placeholders:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._open, self._close = (_special(f"<|vision_{edge}|>", tokenizer) for edge in ("start", "end"))
        self._kinds = {_special(f"<|{kind}_pad|>", tokenizer): kind for kind in ("image", "video")}

    def find(self, prompt: Prompt) -> list[int]:
        """Return the index of each attachment's placeholder. Only the template can have written one."""
        found = [at for at, token_id in enumerate(prompt.token_ids) if token_id in self._kinds]
        if [self._kinds[prompt.token_ids[at]] for at in found] != [one.kind for one in prompt.attachments]:
            counts = f"{len(found)} placeholders for {len(prompt.attachments)} images and videos"
            raise NinferError(f"the chat template does not render each of them: it wrote {counts}; {NO_MEDIA_ADVICE}")
        return found

    def expand(
        self, prompt: Prompt, found: Sequence[int], contents: Sequence[ClipShape | str]
    ) -> tuple[Prompt, list[int]]:
        """Return the expanded prompt, and the index of each image's first token.

        A text in `contents` replaces its placeholder and the tokens that frame it.
        """
        given, done = prompt.token_ids, 0
        token_ids: list[int] = []
        starts, growth = [], [0]
        for at, content in zip(found, contents, strict=True):
            token_ids += given[done:at]
            done = at + 1
            if isinstance(content, str):
                if token_ids[-1:] == [self._open] and given[done : done + 1] == [self._close]:
                    token_ids.pop()
                    done += 1
                token_ids += self._tokenizer.encode(self._tokenizer.as_plain(content))
            elif not content.times:
                starts.append(len(token_ids))
                token_ids += [given[at]] * content.tokens_per_image
            else:
                for stamp in self._tokenizer.encode_many([f"<{time:.1f} seconds>" for time in content.times]):
                    token_ids += [*stamp, self._open]
                    starts.append(len(token_ids))
                    token_ids += [given[at]] * content.tokens_per_image + [self._close]
            growth.append(len(token_ids) - done)
        breakpoints = tuple(at + growth[bisect_left(found, at)] for at in prompt.breakpoints)
        return replace(prompt, token_ids=token_ids + given[done:], breakpoints=breakpoints, attachments=()), starts


def _special(spelling: str, tokenizer: Tokenizer) -> int:
    for token_id in tokenizer.special_ids:
        if tokenizer.added_tokens[token_id].content == spelling:
            return int(token_id)
    raise NinferError(f"the model's tokenizer lacks the special token {spelling}; leave out --vision")
