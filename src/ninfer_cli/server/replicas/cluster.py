"""Starts a private Ray cluster, or joins the one that was named."""

import logging
import os
import secrets
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.replicas.placement import AUTO, split_address

CONNECT_SECONDS = 10
WATCH_SECONDS = 0.2
MAX_FOLDER_BYTES = 20
"""Ray's sockets are far below its folder, and a socket's path has about 100."""
OBJECT_STORE_BYTES = 80 << 20
"""Close to Ray's minimum, since no request passes through the object store."""

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system: the node's address is loopback, and Ray does not aim a socket at a public DNS server to find one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would treat SIGTERM as a crash.
}


@contextmanager
def connected(address: str | None, cpus: int, gpus: bool, on_death: Callable[[], None]) -> Iterator[None]:
    """Connect to a cluster. Enter this before anything imports Ray, which reads its environment once.

    With no address the cluster is our own, and the other arguments apply. `on_death` is called from another thread.
    """
    os.environ.update(_ENVIRONMENT)
    inherited = os.environ.pop("RAY_ADDRESS", None)
    if inherited and address == AUTO:
        address = inherited
    with _own(cpus, gpus, on_death) if address is None else _joined(address):
        yield


@contextmanager
def _own(cpus: int, gpus: bool, on_death: Callable[[], None]) -> Iterator[None]:
    """Ray Serve opens a port on every interface in each replica, and other users can reach loopback: hence a token."""
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    _leave_out_the_dashboard()
    too_deep = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > MAX_FOLDER_BYTES
    folder = tempfile.mkdtemp(prefix="ninfer-", dir="/tmp" if too_deep else None)
    processes: list[psutil.Process] = []

    def clear_up() -> None:
        """Ray's agents can outlive their node by a minute."""
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(folder, ignore_errors=True)

    def died() -> None:
        processes.extend(psutil.Process().children(recursive=True))
        clear_up()
        on_death()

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
            try:
                with _watched(died):
                    yield
            finally:
                processes.extend(psutil.Process().children(recursive=True))
    finally:
        clear_up()


@contextmanager
def _watched(on_death: Callable[[], None]) -> Iterator[None]:
    """Call `on_death` if the GCS or the raylet dies, as calls to Ray then hang. A service manager may kill them."""
    vital = [child for child in psutil.Process().children() if child.name().startswith(("gcs_server", "raylet"))]
    over = threading.Event()

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while all(process.status() != psutil.STATUS_ZOMBIE for process in vital):
                if over.wait(WATCH_SECONDS):
                    return
        if not over.is_set():
            on_death()

    threading.Thread(target=watch, name="cluster", daemon=True).start()
    try:
        yield
    finally:
        over.set()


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
