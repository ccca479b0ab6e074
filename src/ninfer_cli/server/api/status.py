"""The routes that describe the server and its model."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

import ninfer_cli
from ninfer_cli.engine.request.settings import settings_for
from ninfer_cli.engine.service.job import Job
from ninfer_cli.engine.service.worker import ServiceStats
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.offload import ExpertCounts
from ninfer_cli.server.api.common.sampling_params import default_params
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.served_model import ModelCard, ServedModel

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
@router.api_route("/v1/health", methods=["GET", "HEAD"])
async def health() -> Response:
    return JSONResponse({"status": "ok", "version": ninfer_cli.__version__})


@router.get("/v1")
async def index(http: Request) -> Response:
    about = {"object": "ninfer.index", "version": ninfer_cli.__version__, "model": ServedModel.of(http).card.id}
    return JSONResponse(about | {"routes": http.app.state.routes})


@router.get("/v1/models")
@router.get("/models")
async def models(http: Request) -> Response:
    return JSONResponse(model_list([model_object(ServedModel.of(http).card)]))


@router.get("/v1/models/{id:path}")
async def model(http: Request, id: str) -> Response:
    card = ServedModel.of(http).card
    if id != card.id:
        raise ApiError(404, "model_not_found", f"there is no model {id[:100]!r}; this server has {card.id}", "model")
    return JSONResponse(model_object(card))


@router.get("/props")
async def props(http: Request) -> Response:
    served = ServedModel.of(http)
    card, settings = served.card, settings_for({}, served.options.defaults)
    params = {}
    if not card.embeds:
        params = await served.work(default_params, served.loaded.frontend, served.options.defaults)
        params |= {"seed": -1 if settings.seed is None else settings.seed, "n_predict": settings.max_new or -1}
    return JSONResponse(
        {
            "default_generation_settings": {"n_ctx": card.context, "speculative": bool(card.drafter), "params": params},
            "total_slots": card.slots,
            "model_alias": card.id,
            "model_path": card.file,
            "modalities": {"vision": card.vision, "video": card.vision, "audio": False},
            "build_info": f"ninfer {ninfer_cli.__version__}",
        }
    )


@router.get("/slots")
async def slots(http: Request) -> Response:
    served = ServedModel.of(http)
    running = (await served.stats()).running
    return JSONResponse([_slot(id, served.card, running.get(id)) for id in range(served.card.slots)])


@router.get("/v1/load")
async def load(http: Request) -> Response:
    return JSONResponse(_load(http, await ServedModel.of(http).stats()))


@router.get("/stats")
async def get_stats(http: Request) -> Response:
    served = ServedModel.of(http)
    stats = await served.stats()
    occupancy = stats.occupancy
    queue = {
        "waiting": occupancy.waiting,
        "limit": served.options.max_pending_requests,
        "timeout_ms": served.options.pending_timeout_ms,
        "longest_wait_seconds": round(stats.longest_wait, 3),
    }
    engine = {"steps": stats.totals.steps, "preemptions": occupancy.preemptions, "evictions": occupancy.evictions}
    return JSONResponse(_load(http, stats) | {"object": "ninfer.stats", "queue": queue, "engine": engine})


def model_list(models: list[dict[str, Any]]) -> dict[str, Any]:
    first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
    return {"object": "list", "data": models, "has_more": False, "first_id": first, "last_id": last}


def bare_model_object(id: str, created: int) -> dict[str, Any]:
    """A model object with the members that OpenAI's and Anthropic's must have."""
    return {
        "id": id,
        "object": "model",
        "created": created,
        "owned_by": "ninfer",
        "type": "model",
        "display_name": id,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
    }


def model_object(card: ModelCard) -> dict[str, Any]:
    inputs = ["text", "image", "video"] if card.vision else ["text"]
    return {
        **bare_model_object(card.id, card.created),
        **dict.fromkeys(("max_model_len", "context_window", "context_length", "max_input_tokens"), card.context),
        "modalities": {"vision": card.vision},
        "architecture": {"input_modalities": inputs, "output_modalities": ["embeddings" if card.embeds else "text"]},
        "meta": {
            "n_vocab": card.vocab_size,
            "n_ctx": card.context,
            "n_ctx_train": card.native_context,
            "n_embd": card.hidden_size,
            "n_params": card.parameters,
            "size": card.bytes,
            "ftype": card.format,
        },
    }


def _slot(id: int, card: ModelCard, job: Job | None) -> dict[str, Any]:
    slot = {"id": id, "n_ctx": card.context, "speculative": bool(card.drafter), "is_processing": job is not None}
    if job is None:
        return slot
    return slot | {
        "n_prompt_tokens": len(job.request.prompt.token_ids),
        "n_prompt_tokens_cache": job.cached,
        "n_prompt_tokens_processed": job.processed,
        "n_decoded": job.generated,
    }


def _load(http: Request, stats: ServiceStats) -> dict[str, Any]:
    served, occupancy = ServedModel.of(http), stats.occupancy
    request_log: RequestLog = http.app.state.request_log
    return {
        "object": "ninfer.load",
        "model": served.card.id,
        "uptime_seconds": round(request_log.uptime, 3),
        "capacity": {
            "slots": occupancy.slots,
            "max_context": served.card.context,
            "kv_tokens": occupancy.pages * PAGE_TOKENS,
            "kv_dtype": served.card.kv_dtype,
            "drafter": served.card.drafter,
            "vision": served.card.vision,
            "max_request_mib": served.options.max_request_mib,
            "page_tokens": PAGE_TOKENS,
            "max_pending_requests": served.options.max_pending_requests,
        },
        "requests": {"running": occupancy.running, "waiting": occupancy.waiting},
        "occupancy": asdict(occupancy),
        "counters": {**request_log.counts, **{name: n for name, n in asdict(stats.totals).items() if name != "steps"}},
        "expert_hit_rate": ExpertCounts(stats.totals.expert_lookups, stats.totals.expert_misses).hit_rate,
    }
