"""`ninfer serve`: its flags."""

import os
from dataclasses import asdict, replace
from ipaddress import ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.config.ninfer_compat import HostCacheAliases
from ninfer_cli.cli.config.profiles import Rereading, chosen_model, reread
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups, option, path_option, switch
from ninfer_cli.cli.flags.reasoning import ReasoningFlags
from ninfer_cli.cli.flags.runtime import RuntimeFlags
from ninfer_cli.cli.flags.sampling import SamplingFlags
from ninfer_cli.cli.flags.server import CACHE, MAX_SECONDS, DiskFlags, ReplicaFlags, RouterFlags
from ninfer_cli.cli.terminal.help import GENERAL, REASONING, SAMPLING, Heading
from ninfer_cli.media.access import Access
from ninfer_cli.server.options import VISION_REQUEST_MIB, ServerOptions

if TYPE_CHECKING:
    from ninfer_cli.cli.commands.serve_process import Setup

ACCESS = Heading("Access and the web page")
REQUESTS = Heading("Requests")
EXAMPLES = """
ninfer serve smollm2-360m
ninfer serve --unload-idle-seconds 300
ninfer serve qwen38-27b --profile tuned --host 0.0.0.0 --api-key KEY
"""


@flag_groups()
def command(
    context: typer.Context,
    model: common.OptionalModel = None,
    profile: Annotated[str | None, option("--profile", "NAME", "A set of flags: tuned, int8 or c8.")] = None,
    synthetic: Annotated[
        str | None, option("--synthetic", "NAME", "Serve random weights, as bench does."), GENERAL
    ] = None,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="Where to listen; 0.0.0.0 for all.")
    ] = ServerOptions.host,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port; 0 for any.")] = ServerOptions.port,
    model_id: Annotated[str | None, option("--model-id", "NAME", "The model's public name.")] = None,
    api_key: Annotated[str | None, option("--api-key", "KEY", "Require this key. Or set NINFER_API_KEY.")] = None,
    allow_host: Annotated[
        list[str] | None,
        option("--allow-host", "NAME", "With no key, answer to this domain name too. Repeatable."),
        ACCESS,
    ] = None,
    cors: Annotated[bool, switch("cors", "Let any web page use the server."), ACCESS] = False,
    webui: Annotated[bool, switch("webui", "Serve a web page at /. On by default."), ACCESS] = True,
    webui_dir: Annotated[
        Path | None, path_option("--webui-dir", "DIR", "Serve this page instead of ours."), ACCESS
    ] = None,
    max_concurrency: Annotated[
        int | None, option("--max-concurrency", "N", "Requests that run together. By default, what fits, up to 64.")
    ] = None,
    max_pending_requests: Annotated[
        int, typer.Option(min=0, metavar="N", help="Further requests that may wait."), REQUESTS
    ] = ServerOptions.max_pending_requests,
    pending_timeout_ms: Annotated[
        int, typer.Option(min=1, max=1000 * MAX_SECONDS, metavar="N", help="How long one may wait."), REQUESTS
    ] = ServerOptions.pending_timeout_ms,
    max_request_mib: Annotated[
        int | None,
        option("--max-request-mib", "N", "The largest body: 32 by default, or 128 with --vision.", min=1),
        REQUESTS,
    ] = None,
    allow_media_urls: Annotated[
        bool, switch("allow-media-urls", "Fetch images and video from URLs on the public internet."), ACCESS
    ] = False,
    allow_media_network: Annotated[
        list[str] | None,
        option("--allow-media-network", "CIDR", "Let those URLs reach this address or network too. Repeatable."),
        ACCESS,
    ] = None,
    request_log_jsonl: Annotated[
        Path | None, path_option("--request-log-jsonl", "FILE", "Append a line of JSON for each request."), REQUESTS
    ] = None,
    prefix_reuse: Annotated[bool, switch("prefix-reuse", "Cache prompts. On by default."), CACHE] = True,
    host_cache_mib: Annotated[
        int | None, option("--host-cache-mib", "N", "Host memory for prompts that leave the GPU's cache.", min=0), CACHE
    ] = None,
    host_cache_aliases: HostCacheAliases = HostCacheAliases(),
    disk: DiskFlags = DiskFlags(),
    router: RouterFlags = RouterFlags(),
    replication: ReplicaFlags = ReplicaFlags(),
    chat_template: common.ChatTemplate = None,
    thinking: common.Thinking = True,
    default_reasoning_effort: Annotated[
        common.Effort | None,
        option("--default-reasoning-effort", "LEVEL", "From none and minimal to xhigh and max."),
        REASONING,
    ] = None,
    default_thinking_budget: Annotated[
        int | None, option("--default-thinking-budget", "N", "Close the reasoning after N tokens.", min=1), REASONING
    ] = None,
    preserve_thinking: Annotated[
        bool | None, switch("preserve-thinking", "Keep old reasoning in prompts."), REASONING
    ] = None,
    default_max_tokens: Annotated[
        int | None, option("--default-max-tokens", "N", "By default, output may fill the context.", min=1), REQUESTS
    ] = None,
    assistant_prefill: Annotated[
        bool, switch("assistant-prefill", "Continue a chat's final assistant turn."), REASONING
    ] = False,
    usage_chunk_choice: Annotated[
        bool, switch("usage-chunk-choice", "Put a blank choice in usage chunks."), REQUESTS
    ] = False,
    reasoning: ReasoningFlags = ReasoningFlags(),
    sampling: SamplingFlags = SamplingFlags(),
    seed: Annotated[int | None, option("--seed", "N", "By default, a random one for each request."), SAMPLING] = None,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    config: common.Config = None,
    log_level: common.LogLevel = "info",
) -> None:
    """Serve a model over HTTP, or with no MODEL all that 'ninfer list' shows, each loaded when it is asked for.

    Sampling and thinking flags are defaults for requests, but --greedy overrides them.
    """
    from ninfer_cli.cli.commands.serve_process import Setup
    from ninfer_cli.engine.request.settings import settings_for

    if synthetic is None and not router.names_models:
        model = chosen_model(model, profile)
    if model is not None and synthetic is not None:
        raise NinferError("give either a MODEL, as in 'ninfer serve smollm2-135m', or --synthetic qwen38-27b")
    if "" in (model, synthetic):  # Most likely a variable that was never set.
        raise NinferError("the model's name is empty; give one, or leave it out to serve all of 'ninfer list'")
    defaults = {
        "max_new": default_max_tokens,
        "thinking": thinking,
        "reasoning_effort": default_reasoning_effort,
        "thinking_budget": default_thinking_budget,
        "template_variables": None if preserve_thinking is None else {"preserve_thinking": preserve_thinking},
        "continue_final": assistant_prefill,
        **reasoning.settings(),
        **asdict(sampling),
        "seed": seed,
    }
    settings_for({"thinking": True}, defaults)  # Refuses a value that is out of range.
    runtime_options = replace(
        runtime_flags.chosen(),
        slots=max_concurrency,
        prefix_cache=prefix_reuse,
        host_cache_mib=host_cache_aliases.applied(host_cache_mib),
        disk=disk.chosen(),
    )
    default_request_mib = VISION_REQUEST_MIB if runtime_options.vision else ServerOptions.max_request_mib
    server_options = ServerOptions(
        host=host,
        port=port,
        model_id=model_id and model_id.encode(errors="replace").decode(),
        api_key=_key(api_key),
        allowed_hosts=_allowed_hosts(allow_host or []),
        cors=cors,
        max_pending_requests=max_pending_requests,
        pending_timeout_ms=pending_timeout_ms,
        max_request_mib=max_request_mib or default_request_mib,
        media=_media_access(allow_media_urls, allow_media_network or []),
        defaults=defaults,
        usage_chunk_choice=usage_chunk_choice,
        request_log=request_log_jsonl,
        webui=webui,
        webui_dir=webui_dir,
        stall_seconds=_stall_seconds(),
    )
    name = model or synthetic or ""
    setup = Setup(name, synthetic is not None, chat_template, runtime_options, server_options, replication, router)
    if isinstance(context.obj, Rereading):
        context.obj.result = setup
    else:
        _serve(context, setup)


def _serve(context: typer.Context, setup: "Setup") -> None:
    if setup.model:
        setup.router.check_one_model()
    elif setup.replication.replicas or setup.options.model_id:
        flag = "--replicas" if setup.replication.replicas else "--model-id"
        raise NinferError(f"{flag} needs a MODEL, as in 'ninfer serve smollm2-135m {flag} ...'")
    if setup.model and not setup.router.unload_idle_seconds:
        from ninfer_cli.cli.commands.serve_process import serve

        return serve(setup)
    from ninfer_cli.cli.commands.serve_models import serve_one, serve_several

    return serve_one(setup) if setup.model else serve_several(setup, reread(context))


def _key(flag: str | None) -> str | None:
    """An empty key is refused, as it is most likely a variable that was never set."""
    key = os.environ.get("NINFER_API_KEY") if flag is None else flag
    if key is not None and (not key or key != key.strip() or not key.isprintable()):
        raise NinferError("the API key must not be empty, nor have a line break, or a space at either end")
    return key


def _allowed_hosts(values: list[str]) -> tuple[str, ...]:
    """A value may hold several names, so that one environment variable can list them all."""
    from ninfer_cli.server.http.access import host_name

    names = []
    for given in " ".join(values).replace(",", " ").split():
        if not (name := host_name(given)):
            raise NinferError(f"--allow-host takes names such as llm.example.com, not {given[:100]!r}")
        names.append(name)
    return tuple(names)


def _media_access(urls: bool, networks: list[str]) -> Access:
    if networks and not urls:
        raise NinferError("--allow-media-network needs --allow-media-urls")
    try:
        return Access(urls=urls, networks=tuple(map(ip_network, networks)))
    except ValueError as error:
        raise NinferError(f"--allow-media-network: {error}; give one such as 192.168.1.7 or 192.168.1.0/24") from None


def _stall_seconds() -> float:
    text = os.environ.get("NINFER_DEVICE_STALL_SECONDS")
    try:
        seconds = float(text) if text else ServerOptions.stall_seconds
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= MAX_SECONDS:
        raise NinferError(f"NINFER_DEVICE_STALL_SECONDS must be a number of seconds, or 0 for no limit, not {text!r}")
    return seconds
