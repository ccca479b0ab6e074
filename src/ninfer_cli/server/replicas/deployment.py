"""Deploys the replicas on a Ray cluster, relays their heartbeats and takes them down."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Generator
from typing import Any

import ninfer_cli
from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.base_server import EngineError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Ready
from ninfer_cli.server.replicas import cluster
from ninfer_cli.server.replicas.heartbeat import Envelope, HeartbeatQueue
from ninfer_cli.server.replicas.placement import ReplicaPlacement, without_ray
from ninfer_cli.server.server import Load

TAKE_SECONDS = 0.5
STATUS_SECONDS = 2
HEALTH_PERIOD_SECONDS = 1
HEALTH_TIMEOUT_SECONDS = 15
STOP_SECONDS = 45
"""A replica's time to shut down, which is enough to write the prefix cache to disk."""
START_ATTEMPTS = 3

log = logging.getLogger("ninfer")


def deploy(
    placement: ReplicaPlacement,
    load: Load,
    options: ServerOptions,
    stopping: Callable[[], bool],
    on_death: Callable[[], None],
) -> Generator[list[Envelope], None, None]:
    """With its first two arguments bound, this is a `Deploy`. Ray pickles `load`."""
    with cluster.connected(placement.address, placement.count, placement.gpus > 0, on_death):
        import ray

        try:
            from ray import serve
        except ImportError:
            raise without_ray() from None

        logging.getLogger("ray.serve").disabled = True
        in_cluster = int(ray.cluster_resources().get("GPU", 0))
        gpus = placement.gpus_each(in_cluster)
        if in_cluster < (needed := placement.count * gpus):
            log.warning("the cluster has %d GPUs of the %d needed; waiting for more", in_cluster, needed)
        if stopping():
            return
        name, before = f"ninfer-{secrets.token_hex(4)}", serve.status()
        try:
            heartbeats = _start_queue()
            try:
                _run(name, placement.count, gpus, load, options, heartbeats)
                yield from _listen(name, heartbeats, stopping)
            finally:
                serve.delete(name)
                if placement.address and not (before.applications or before.proxies or serve.status().applications):
                    serve.shutdown()  # Whoever comes next would find it without its proxies.
            yield ray.get(heartbeats.take.remote(0))
        except (ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            raise EngineError(f"the Ray cluster has failed: {_last_line(str(error))}") from None


def _start_queue() -> Any:
    """Start the `HeartbeatQueue` actor on the router's node, so that it survives the loss of any other."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(HeartbeatQueue).options(num_cpus=0, scheduling_strategy=here, enable_task_events=False).remote()


def _run(name: str, count: int, gpus: int, load: Load, options: ServerOptions, heartbeats: Any) -> None:
    from ray import serve

    from ninfer_cli.server.replicas.actor import ModelReplica, ReplicaConfig

    deployment = serve.deployment(
        num_replicas=count,
        ray_actor_options={"num_cpus": 1, "num_gpus": gpus},
        health_check_period_s=HEALTH_PERIOD_SECONDS,
        health_check_timeout_s=HEALTH_TIMEOUT_SECONDS,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=STOP_SECONDS,
        max_constructor_retry_count=START_ATTEMPTS,
    )(ModelReplica)
    config = ReplicaConfig(options, load, os.getcwd(), log.getEffectiveLevel(), ninfer_cli.__version__)
    serve.start(proxy_location="Disabled")
    target = serve.RunTarget(deployment.bind(config, heartbeats), name=name, route_prefix=None)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def _listen(name: str, heartbeats: Any, stopping: Callable[[], bool]) -> Generator[list[Envelope], None, None]:
    import ray

    started, due = False, time.monotonic() + STATUS_SECONDS
    while not stopping():
        envelopes = ray.get(heartbeats.take.remote(TAKE_SECONDS))
        started = started or any(isinstance(heartbeat, Ready) for _, heartbeat in envelopes)
        yield envelopes
        if not envelopes and time.monotonic() > due:
            _check(name, started)
            due = time.monotonic() + STATUS_SECONDS


def _check(name: str, started: bool) -> None:
    """Raise if Ray could start no replica or someone has deleted them, which no heartbeat can report."""
    from ray import serve

    application = serve.status().applications.get(name)
    if application is None:
        raise EngineError(f"the application {name} was deleted from the Ray cluster")
    if application.status == "DEPLOY_FAILED" and not started:
        reasons = [deployment.message for deployment in application.deployments.values()]
        raise NinferError(f"Ray could not start a replica: {_last_line(''.join(reasons) or application.message)}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
