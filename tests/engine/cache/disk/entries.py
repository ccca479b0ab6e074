"""A chat, and a folder that holds its entries."""

from tests.engine.cache.disk.runtimes import ask, settle, toy_on_disk
from tests.engine.cache.prompts import text

CHAT = text(700, 0)


def stored(folder, *prompts, **options):
    """Leaves an entry of exactly each prompt."""
    with toy_on_disk(folder, **options) as runtime:
        for prompt in prompts:
            ask(runtime, prompt, limit=1)
            settle(runtime)
