"""Runs more prompts for one HTTP request than the queue could hold."""

import asyncio
import time
from collections.abc import Sequence

from starlette.requests import Request as Http

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.service.worker import OverloadedError
from ninfer_cli.server.response_stream import Answer, client_gone
from ninfer_cli.server.served_model import ServedModel

RETRY_SECONDS = 0.05


async def answer_in_batches(served: ServedModel, http: Http, requests: Sequence[Request]) -> list[Answer]:
    """Each batch joins the end of the queue and takes at most half of its places, so other requests get their turns.

    A full queue refuses the first batch. A later one waits for a place, so that finished work is not lost.
    """
    largest = max(min(served.card.slots, served.service.capacity // 2), 1)
    answers: list[Answer] = []
    size, last_progress = largest, time.monotonic()
    while len(answers) < len(requests):
        try:
            stream = served.start(http, requests[len(answers) : len(answers) + size])
        except OverloadedError:
            if size > 1:
                size //= 2
                continue
            if not answers or time.monotonic() - last_progress > served.options.pending_timeout_ms / 1000:
                raise
            if await http.is_disconnected():
                raise client_gone() from None
            await asyncio.sleep(RETRY_SECONDS)
        else:
            answers += await stream.collect()
            size, last_progress = largest, time.monotonic()
    return answers
