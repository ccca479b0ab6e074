"""The settings of a server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ninfer_cli.media.access import DATA_ONLY, Access

VISION_REQUEST_MIB = 128
"""The default limit on a body with --vision, since clients resend their images in base64 on every turn."""


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8080
    """0 takes any free port."""
    model_id: str | None = None
    """The model's public name, if not the one in its file."""
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    """More names, in lower case, by which a server with no key may be reached."""
    cors: bool = False
    max_pending_requests: int = 256
    """Requests that may wait, beyond one for each slot."""
    pending_timeout_ms: int = 600_000
    max_request_mib: int = 32
    media: Access = DATA_ONLY
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Settings`, for requests that leave them out."""
    usage_chunk_choice: bool = False
    """Whether a chat stream's usage chunk has a blank choice, for clients that refuse an empty list."""
    request_log: Path | None = None
    webui: bool = True
    webui_dir: Path | None = None
    keep_alive_seconds: float = 5.0
    stall_seconds: float = 120.0
    """How long a step on a GPU may take before the server gives up. 0 sets no limit."""
