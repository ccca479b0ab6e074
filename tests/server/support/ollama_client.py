"""Ollama's official client, pointed at a test server."""

from functools import cache

import ollama

from tests.support.waiting import PATIENCE_SECONDS


@cache
def ollama_of(served):
    return ollama.Client(host=served.url, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)
