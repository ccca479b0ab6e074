"""Starts a private Ray cluster, or joins the one that was named."""

import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.replicas.placement import AUTO, split_address

CONNECT_SECONDS = 10
OBJECT_STORE_BYTES = 80 << 20
"""Near the least that Ray allows. No request passes through it."""

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system: the node's address is loopback, and Ray does not aim a socket at a public DNS server to find one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would treat SIGTERM as a crash.
}


@contextmanager
def connected(address: str | None, cpus: int = 1, *, gpus: bool = False) -> Iterator[None]:
    """Enter it before anything imports Ray, which reads its environment once. `cpus` and `gpus` are for our own."""
    os.environ.update(_ENVIRONMENT)
    inherited = os.environ.pop("RAY_ADDRESS", None)
    if address is None:
        with _own(cpus, gpus):
            yield
    else:
        with _joined(inherited if inherited and address == AUTO else address):
            yield


@contextmanager
def _own(cpus: int, gpus: bool) -> Iterator[None]:
    """Ray Serve opens a port on every interface in each replica, and other users can reach loopback: hence a token."""
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    _leave_out_the_dashboard()
    folder = tempfile.mkdtemp(prefix="ninfer-")
    try:
        with _session(
            "cannot start Ray",
            address="local",
            num_cpus=cpus,
            num_gpus=None if gpus else 0,
            resources={"TPU": 0},  # Or on finding one it would ask the cloud's metadata service about it.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=folder,
        ):
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address != AUTO:
        try:  # Ray itself would try for minutes.
            socket.create_connection(split_address(address), CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise NinferError(f"there is no Ray cluster at {address}: {reason}; check --ray-address") from None
    with _session(f"cannot join the Ray cluster at {address}, of which this machine must be a node", address=address):
        yield


@contextmanager
def _session(failure: str, **settings: Any) -> Iterator[None]:
    import ray

    try:
        try:
            ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **settings)
        except Exception as error:
            raise NinferError(f"{failure}: {error}") from None
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def _leave_out_the_dashboard() -> None:
    """With no dashboard and no statistics Ray still starts its process, which asks three clouds' metadata addresses.

    No setting prevents that.
    """
    import ray
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise NinferError(f"cannot keep a cluster of Ray {ray.__version__} private; start one and give --ray-address")
    setattr(Node, "start_api_server", lambda *arguments, **keywords: None)  # noqa: B010
