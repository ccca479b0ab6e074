"""Sends each request to the replica that suits it."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from ninfer_cli.server.http.body_queue import TURNS, BodyQueue
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.proxy.relay import RESPONSES, Relay
from ninfer_cli.server.proxy.upstream import UnreachableError, UpstreamClient
from ninfer_cli.server.readiness import unavailable
from ninfer_cli.server.replicas.affinity import GENERATING, PrefixAffinity, affinity_of, digest_of
from ninfer_cli.server.replicas.policy import RoutingPolicy
from ninfer_cli.server.replicas.pool import Replica, ReplicaPool
from ninfer_cli.server.response_stream import disconnected
from ninfer_cli.server.served_model import SMALL_BODY_BYTES, WORKERS


class Proxy:
    def __init__(self, pool: ReplicaPool, client: UpstreamClient, max_request_mib: int) -> None:
        self._pool = pool
        self._client = client
        self._body_queue = BodyQueue(max_request_mib)
        self._policy = RoutingPolicy()
        self._workers = ThreadPoolExecutor(WORKERS + TURNS, "affinity")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._body_queue.receive(Request(scope, receive)) if scope["method"] == "POST" else b""
        compute = partial(affinity_of, scope["path"], body, tuple(self._policy.lengths))
        if len(body) <= SMALL_BODY_BYTES:
            affinity = compute()
        else:
            affinity = await asyncio.get_running_loop().run_in_executor(self._workers, compute)
        RequestContext.of(scope).preparation.close()
        relay, disconnect = Relay(scope, body, send), asyncio.create_task(disconnected(receive))
        try:
            async with relay.answering():
                for replica in self._candidates(scope, affinity):
                    if scope["path"] == RESPONSES:
                        relay.on_response_id = partial(self._note_response, replica)
                    with suppress(UnreachableError):
                        await replica.run(relay.ask(self._client, replica), disconnect)
                        break
        finally:
            disconnect.cancel()

    def _candidates(self, scope: Scope, affinity: PrefixAffinity) -> Iterator[Replica]:
        """The replicas to try, best first. It raises once all have been tried."""
        tried = set()
        while untried := [replica for replica in self._pool.require() if replica not in tried]:
            replica = self._policy.choose(affinity, untried)
            tried.add(replica)
            if scope["method"] == "POST" and scope["path"] in GENERATING:
                self._policy.note(affinity, replica)
            yield replica
        raise none_reachable()

    def _note_response(self, replica: Replica, response_id: str) -> None:
        self._policy.note_response(digest_of(response_id), replica)


def none_reachable() -> ApiError:
    return unavailable("replicas_unreachable", "no replica takes a connection; try again shortly")
