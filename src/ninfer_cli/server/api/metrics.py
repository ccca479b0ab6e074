"""`/metrics`, for Prometheus. The `llamacpp:` series have llama.cpp's names, so that its dashboards work."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ninfer_cli.engine.service.worker import ServiceStats
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.offload import ExpertCounts
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.served_model import ServedModel

router = APIRouter()


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    collector = _Collector(await ServedModel.of(http).stats(), http.app.state.request_log)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _Collector:
    stats: ServiceStats
    request_log: RequestLog

    def collect(self) -> Iterator[Metric]:
        totals, occupancy, log = self.stats.totals, self.stats.occupancy, self.request_log
        counts = log.counts
        counters = (
            ("llamacpp:prompt_tokens", "Prompt tokens computed.", totals.prefilled_tokens),
            ("llamacpp:prompt_seconds", "Time on the prompts of finished requests.", log.prompt_seconds),
            ("llamacpp:tokens_predicted", "Tokens generated.", totals.generated_tokens),
            ("llamacpp:tokens_predicted_seconds", "Time on the output of finished requests.", log.decode_seconds),
            ("llamacpp:n_decode", "Steps of the engine.", totals.steps),
            ("ninfer:requests", "Requests that were accepted for generation and have ended.", counts["requests"]),
            ("ninfer:requests_failed", "Requests that ended with an error.", counts["requests_failed"]),
            ("ninfer:requests_cancelled", "Requests whose client hung up.", counts["requests_cancelled"]),
            ("ninfer:requests_rejected", "Requests that were refused.", counts["requests_rejected"]),
            ("ninfer:prefix_cache_query_tokens", "Prompt tokens, cached or not.", totals.prompt_tokens),
            ("ninfer:prefix_cache_hit_tokens", "Prompt tokens taken from the cache.", totals.cached_tokens),
            ("ninfer:prefix_cache_evictions", "Entries dropped from the cache.", occupancy.evictions),
            ("ninfer:draft_rounds", "Steps of a sequence in which it had drafts.", totals.draft_rounds),
            ("ninfer:draft_tokens", "Drafts that were verified, n-grams included.", totals.drafted_tokens),
            ("ninfer:draft_accepted_tokens", "Drafts that were accepted.", totals.accepted_tokens),
            ("ninfer:expert_lookups", "Experts that decode steps needed from the host's.", totals.expert_lookups),
            ("ninfer:expert_misses", "Those that the GPU's cache did not hold.", totals.expert_misses),
            ("ninfer:preemptions", "Sequences preempted for lack of pages.", occupancy.preemptions),
            ("ninfer:disk_writes", "Entries of the prefix cache written to disk.", occupancy.disk_writes),
            ("ninfer:disk_written_bytes", "Bytes of pages written to disk.", occupancy.disk_written_bytes),
            ("ninfer:disk_restores", "Entries read back from disk.", occupancy.disk_restores),
            ("ninfer:disk_restored_tokens", "Tokens read back from disk.", occupancy.disk_restored_tokens),
            ("ninfer:disk_failures", "Reads and writes that failed.", occupancy.disk_failures),
        )
        gauges = (
            ("llamacpp:prompt_tokens_seconds", "Mean tok/s.", _rate(totals.prefilled_tokens, log.prompt_seconds)),
            ("llamacpp:predicted_tokens_seconds", "Mean tok/s.", _rate(totals.generated_tokens, log.decode_seconds)),
            ("llamacpp:requests_processing", "Sequences running.", occupancy.running),
            ("llamacpp:requests_deferred", "Sequences waiting.", occupancy.waiting),
            ("llamacpp:kv_cache_usage_ratio", "Share in running sequences.", occupancy.pages_running / occupancy.pages),
            ("llamacpp:kv_cache_tokens", "Tokens in running sequences' pages.", occupancy.pages_running * PAGE_TOKENS),
            ("ninfer:slots", "Sequences that can run together.", occupancy.slots),
            ("ninfer:kv_pages", "Pages of the KV cache.", occupancy.pages),
            ("ninfer:kv_pages_cached", "Pages that only the prefix cache holds.", occupancy.pages_cached),
            ("ninfer:host_pages", "Pages of the host pool.", occupancy.host_pages),
            ("ninfer:host_pages_cached", "Host pages in use.", occupancy.host_pages_cached),
            ("ninfer:disk_entries", "Entries on disk for this model and these settings.", occupancy.disk_entries),
            ("ninfer:disk_bytes", "The size of the disk cache's folder.", occupancy.disk_bytes),
            ("ninfer:disk_pending", "Entries that are being written, or may be soon.", occupancy.disk_pending),
            ("ninfer:uptime_seconds", "Time since the start.", log.uptime),
        )
        yield from (CounterMetricFamily(*counter) for counter in counters)
        yield from (GaugeMetricFamily(*gauge) for gauge in gauges)
        if (hit_rate := ExpertCounts(totals.expert_lookups, totals.expert_misses).hit_rate) is not None:
            yield GaugeMetricFamily("ninfer:expert_hit_rate", "The expert cache's, since the start.", hit_rate)
        yield from log.first_token_seconds.collect()


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds else 0.0
