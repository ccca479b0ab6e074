"""The status and metrics routes of the router, which combine the answers of all replicas."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import JSONResponse, Response

from ninfer_cli.ops.offload import ExpertCounts
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.proxy.heartbeat import Loading, Ready
from ninfer_cli.server.proxy.metrics import merged_metrics
from ninfer_cli.server.proxy.upstream import UpstreamClient
from ninfer_cli.server.replicas.pool import Replica, ReplicaPool
from ninfer_cli.server.replicas.proxy import none_reachable

PATHS = ("/stats", "/v1/load", "/slots", "/props", "/metrics")
_NOT_SUMMED = {
    "max_context": min,
    "max_request_mib": min,
    "page_tokens": min,
    "timeout_ms": min,
    "uptime_seconds": max,
    "longest_wait_seconds": max,
}


async def overview(path: str, pool: ReplicaPool, client: UpstreamClient) -> Response:
    texts = await _ask_all(path, pool, client)
    if path == "/metrics":
        return Response(generate_latest(_Collector(pool, texts)), media_type=CONTENT_TYPE_LATEST)
    answers = {replica: json.loads(text) for replica, text in texts.items()}
    if path == "/slots":
        slots = [slot | {"replica": replica.number} for replica, some in answers.items() for slot in some]
        return JSONResponse([slot | {"id": id} for id, slot in enumerate(slots)])
    if path == "/props":
        smallest = min(answers.values(), key=lambda props: props["default_generation_settings"]["n_ctx"])
        return JSONResponse(smallest | {"total_slots": sum(props["total_slots"] for props in answers.values())})
    return JSONResponse(_load(pool, answers))


async def _ask_all(path: str, pool: ReplicaPool, client: UpstreamClient) -> dict[Replica, str]:
    """GET `path` from every ready replica. Replicas that fail meanwhile are left out."""
    replicas = sorted(pool.require(), key=lambda replica: replica.number)
    texts = await asyncio.gather(*(client.read(replica, path) for replica in replicas))
    ready = pool.require()
    found = {replica: text for replica, text in zip(replicas, texts, strict=True) if text and replica in ready}
    if not found:
        raise none_reachable()
    return found


def _load(pool: ReplicaPool, answers: dict[Replica, Json]) -> Json:
    """Counters keep what a replica had done before it was lost, so that they never fall."""
    for replica, answer in answers.items():
        replica.counters |= Counter(answer["counters"])
    counted = sum((each.counters for each in pool.replicas.values()), pool.past_counters + pool.request_log.counts)
    total: Json = _combined("", list(answers.values()))
    replicas = sorted(pool.replicas.values(), key=lambda replica: replica.number)
    return total | {
        "uptime_seconds": round(pool.request_log.uptime, 3),
        "counters": {name: counted[name] for name in total["counters"]},
        "expert_hit_rate": ExpertCounts(counted["expert_lookups"], counted["expert_misses"]).hit_rate,
        "replicas_wanted": pool.wanted,
        "replicas": [_described(replica) | answers.get(replica, {}) for replica in replicas],
    }


def _combined(name: str, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _combined(key, [value[key] for value in values]) for key in first}
    if all(type(value) in (int, float) for value in values):
        return _NOT_SUMMED[name](values) if name in _NOT_SUMMED else sum(values)
    return first


def _described(replica: Replica) -> Json:
    match replica.state:
        case Ready(url=url, pid=pid):
            return {"replica": replica.number, "state": "ready", "url": url, "pid": pid}
        case Loading() as progress:
            return {"replica": replica.number, "state": "loading", "progress": asdict(progress)}
    return {"replica": replica.number, "state": "failed"}


@dataclass(frozen=True)
class _Collector:
    pool: ReplicaPool
    texts: dict[Replica, str]

    def collect(self) -> Iterator[Metric]:
        families = merged_metrics("replica", {str(replica.number): text for replica, text in self.texts.items()})
        for name, count in self.pool.request_log.counts.items():
            families[f"ninfer:{name}"].add_sample(f"ninfer:{name}_total", {"replica": "front"}, count)
        yield from families.values()
        yield GaugeMetricFamily("ninfer:replicas_wanted", "Replicas asked for.", self.pool.wanted)
        yield GaugeMetricFamily("ninfer:replicas_ready", "Replicas that answer.", len(self.texts))
