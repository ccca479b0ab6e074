"""A chat with a scripted model. As a program, it is `ninfer` on its own terminal, with the replies in replies.json."""

import json
import sys
from functools import partial
from itertools import chain, cycle
from pathlib import Path

from ninfer_cli.engine.runtime import Runtime
from tests.support.scripted import ScriptedBackend
from tests.support.tiny_model import tokenizer

FOR_EVER = "<for ever>"
"""Ends a reply that goes on until it is stopped."""


def scripted_runtime(replies, record, vision):
    """Stands in for `Runtime`. `record` gets the text of each prompt."""
    words = tokenizer(vision)

    class Backend(ScriptedBackend):
        def script(self, prompt_ids):
            record(words.decode(prompt_ids))
            text, endless, _ = replies.pop(0).partition(FOR_EVER)
            return chain(words.encode(text), cycle(words.encode(" on") if endless else words.encode("<|im_end|>")))

    return partial(Runtime, make_backend=Backend)


if __name__ == "__main__":
    import fcntl
    import termios

    from ninfer_cli.cli import main
    from ninfer_cli.engine.load import model

    def record(prompt):
        with open("prompts.jsonl", "a") as file:
            print(json.dumps(prompt), file=file)

    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    model.Runtime = scripted_runtime(json.loads(Path("replies.json").read_text()), record, "--vision" in sys.argv)
    main()
