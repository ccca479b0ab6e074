"""`cache_salt` and `cache_prompt` on every route that generates, as the replies and the disk folder show them."""

from contextlib import closing, contextmanager

from tests.engine.cache.disk.runtimes import files, on_disk
from tests.server.support.served import GENERATING, Served

LENGTH = 100
CACHED = {
    "/v1/chat/completions": lambda reply: reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    "/v1/messages": lambda reply: reply["usage"]["cache_read_input_tokens"],
    "/v1/responses": lambda reply: reply["usage"]["input_tokens_details"]["cached_tokens"],
    "/v1/completions": lambda reply: reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    "/completion": lambda reply: reply["timings"]["cache_n"],
}
COLD = dict.fromkeys(GENERATING, 0)


@contextmanager
def serving(folder):
    """A clean stop writes the entries that are not on disk yet."""
    with closing(Served(runtime=on_disk(folder))) as server:
        yield server
    server.wait_for_exit()


def cached(server, *, more=0, **fields):
    """Send each route a text of its own. A raw prompt gets `more` tokens, as it resumes only from a shorter one."""
    counts = {}
    for digit, (path, asking) in enumerate(GENERATING.items()):
        body = asking(str(digit) * LENGTH) | {"max_tokens": 1, **fields}
        if "prompt" in body:
            body["prompt"] += "9" * more
        counts[path] = CACHED[path](server.http.post(path, json=body).raise_for_status().json())
    return counts


def test_only_an_equal_salt_finds_a_prompt_in_memory(tmp_path):
    with serving(tmp_path) as server:
        assert cached(server, cache_salt="alice") == COLD
        assert cached(server, more=1, cache_salt="bob") == cached(server, more=2) == COLD
        assert min(cached(server, more=3, cache_salt="alice").values()) >= LENGTH


def test_only_an_equal_salt_finds_a_prompt_on_disk(tmp_path):
    with serving(tmp_path) as server:
        cached(server, cache_salt="alice")
    with serving(tmp_path) as server:
        assert cached(server, more=1, cache_salt="bob") == cached(server, more=2) == COLD
        assert min(cached(server, more=3, cache_salt="alice").values()) >= LENGTH


def test_without_cache_prompt_nothing_is_kept_or_reused(tmp_path):
    with serving(tmp_path) as server:
        assert cached(server, cache_prompt=False) == COLD
    assert files(tmp_path, ".entry") == files(tmp_path, ".pages") == []
    with serving(tmp_path) as server:
        assert cached(server, cache_prompt=False) == cached(server, more=1) == COLD
        assert cached(server, more=2, cache_prompt=False) == COLD
    assert len(files(tmp_path, ".entry")) >= len(GENERATING)
