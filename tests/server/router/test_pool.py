"""Which model is loaded when, and who waits, with children that only follow their orders."""

import asyncio
import itertools
import random
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.service.worker import OverloadedError, QueueTimeoutError
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Failed, Gone, Ready
from ninfer_cli.server.response_stream import client_gone
from ninfer_cli.server.router import pool as pool_module
from ninfer_cli.server.router.channel import Opened, Room, Start, Stop
from ninfer_cli.server.router.offer import Offer
from ninfer_cli.server.router.pool import ModelPool


def in_a_loop(test):
    @wraps(test)
    def run(*arguments, **named):
        asyncio.run(test(*arguments, **named))

    return run


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The pool's time, which creeps, and jumps as `skipped` is raised."""
    ticks, clock = itertools.count(), SimpleNamespace(skipped=0)
    monkeypatch.setattr(pool_module, "time", SimpleNamespace(monotonic=lambda: clock.skipped + next(ticks) * 1e-6))
    return clock


async def settle(turns=30):
    for _ in range(turns):
        await asyncio.sleep(0)


class Puppet:
    """A model named `broken` does not open, one named `mute` never gets ready, and one named `deaf` does not stop."""

    ending = "its process was ended by signal 9"

    def __init__(self, machine):
        self.machine, self.id = machine, None
        self.ended = asyncio.get_running_loop().create_future()
        self.on_heartbeat = lambda heartbeat: None

    def send(self, order):
        if isinstance(order, Start):
            self.id = order.load
            self._report(
                *([Failed("/home/a b/broken.gguf is cut short"), Gone()] if self.id == "broken" else [Opened()])
            )
        elif isinstance(order, Room):
            self.machine.in_memory.add(self)
            self.machine.most = max(self.machine.most, len(self.machine.in_memory))
            self.machine.loads.append(self.id)
            if self.id != "mute":
                self._report(Ready("", 0, SimpleNamespace(slots=1, context=1)))
        elif isinstance(order, Stop) and self.id != "deaf":
            self.kill()

    async def call(self, function):
        await self.ended
        raise NinferError(self.ending)

    def kill(self):
        self._report(Gone())

    def _report(self, *heartbeats):
        async def deliver():
            await settle(self.machine.chance.randrange(3))
            for heartbeat in heartbeats:
                if not self.ended.done():
                    if isinstance(heartbeat, Gone):
                        self.machine.in_memory.discard(self)
                        self.ended.set_result(None)
                    self.on_heartbeat(heartbeat)

        self.machine.tasks.append(asyncio.create_task(deliver()))


class Machine:
    def __init__(self, limit=1, idle=0, seed=0, **options):
        self.in_memory, self.most, self.loads, self.tasks, self.chance = set(), 0, [], [], random.Random(seed)
        self.pool = ModelPool(limit, ServerOptions(**options), lambda: Puppet(self), print)
        self.offers = [
            Offer(id, Path(f"/home/a b/{id}.gguf"), 0, None, None, None, None, load=id, idle_seconds=idle)
            for id in ("a", "b", "c", "broken", "mute", "deaf")
        ]
        self.pool.offer(self.offers)

    def ask(self, id, **wishes):
        """Begin a request, which lasts until its `end` is set."""
        request = SimpleNamespace(child=None, end=asyncio.Event(), gone=asyncio.get_running_loop().create_future())

        async def run():
            async with self.pool.using(self.pool.models[id], request.gone, **wishes) as request.child:
                await request.end.wait()

        request.task = asyncio.create_task(run())
        self.tasks.append(request.task)
        return request

    async def use(self, id, **wishes):
        request = self.ask(id, **wishes)
        request.end.set()
        await request.task
        await settle()

    async def loaded(self):
        self.pool.advance()
        await settle()
        return {id for id, model in self.pool.models.items() if model.status == "loaded"}


@in_a_loop
async def test_the_longest_idle_model_makes_room_and_a_busy_one_stays():
    machine = Machine(limit=2)
    for id in "abac":
        await machine.use(id)
    assert await machine.loaded() == {"a", "c"}
    busy = machine.ask("a")
    await machine.use("c")
    await machine.use("b")
    assert (await machine.loaded(), busy.child.id, machine.most) == ({"a", "b"}, "a", 2)


@in_a_loop
async def test_a_stream_of_requests_for_the_loaded_model_starves_no_other():
    machine = Machine()
    first = machine.ask("a")
    await settle()
    other, third = machine.ask("b"), machine.ask("c")
    await settle()
    later, also = machine.ask("a"), machine.ask("b")
    await settle()
    assert [each.child for each in (other, third, later, also)] == [None] * 4
    for request in (first, other, also, third, later):
        request.end.set()
    await later.task
    assert machine.loads == ["a", "b", "c", "a"]


@in_a_loop
async def test_a_held_model_takes_requests_again_when_nobody_waits_for_its_room():
    machine = Machine()
    machine.ask("a")
    await settle()
    other = machine.ask("b")
    await settle()
    later = machine.ask("a")
    other.gone.set_result(client_gone())
    with pytest.raises(ApiError, match="closed the connection"):
        await other.task
    assert (await machine.loaded(), later.child.id, machine.loads) == ({"a"}, "a", ["a"])
    assert machine.pool.models["b"].status == "unloaded"


@in_a_loop
async def test_waiting_is_bounded_in_number_and_in_time():
    machine = Machine(max_pending_requests=2, pending_timeout_ms=50)
    machine.ask("a", patient=True)
    await settle()
    *waiting, refused = [machine.ask("b") for _ in range(3)]
    with pytest.raises(OverloadedError):
        await refused.task
    for request in waiting:
        with pytest.raises(QueueTimeoutError, match="for b to load"):
            await request.task
    with pytest.raises(QueueTimeoutError, match="a still has requests"):
        await machine.pool.unload(machine.pool.models["a"])


@in_a_loop
async def test_a_file_that_does_not_open_costs_no_other_its_place_and_shows_no_folder():
    machine = Machine()
    await machine.use("a")
    for _ in range(2):
        with pytest.raises(ApiError, match=r"^broken could not load: broken\.gguf is cut short$"):
            await machine.use("broken")
    assert (await machine.loaded(), machine.loads) == ({"a"}, ["a"])


@in_a_loop
async def test_children_that_hang_are_killed_and_the_queue_moves_on(clock):
    machine = Machine()
    await machine.use("deaf")
    mute, last = machine.ask("mute"), machine.ask("a")
    for seconds in (pool_module.STOP_SECONDS, pool_module.SILENT_SECONDS):
        assert await machine.loaded() == await machine.loaded() == set()
        clock.skipped += seconds + 1
    assert await machine.loaded() == {"a"}
    with pytest.raises(ApiError, match="no progress"):
        await mute.task
    assert (last.child.id, machine.most) == ("a", 1)


@in_a_loop
async def test_idle_time_counts_from_the_last_request_and_a_request_may_set_it(clock):
    machine = Machine(limit=0, idle=100)
    busy = machine.ask("a")
    await machine.use("b", idle_seconds=float("inf"))
    await machine.use("c", idle_seconds=0)
    clock.skipped += 1000
    assert await machine.loaded() == {"a", "b"}
    busy.end.set()
    await busy.task
    for seconds, expected in ((99, {"a", "b"}), (2, {"b"})):
        clock.skipped += seconds
        assert await machine.loaded() == expected
    await machine.use("c")
    assert await machine.loaded() == {"b", "c"}


@in_a_loop
async def test_an_unload_waits_for_open_requests_and_later_ones_load_again():
    machine = Machine()
    first = machine.ask("a")
    await settle()
    unloading = asyncio.create_task(machine.pool.unload(machine.pool.models["a"]))
    later = machine.ask("a")
    await settle()
    assert (unloading.done(), later.child) == (False, None)
    first.end.set()
    await unloading
    assert (await machine.loaded(), first.child.ended.done(), machine.loads) == ({"a"}, True, ["a", "a"])


@in_a_loop
async def test_a_model_whose_file_has_gone_stays_until_it_is_unloaded():
    machine = Machine()
    await machine.use("a")
    machine.pool.offer(machine.offers[1:2])
    assert list(machine.pool.models) == ["a", "b"]
    await machine.use("b")
    machine.pool.offer(machine.offers[1:2])
    assert list(machine.pool.models) == ["b"]


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("seed", range(10))
@in_a_loop
async def test_random_traffic_keeps_the_limit_and_every_wait_is_short(limit, seed):
    machine, chance = Machine(limit, seed=seed), random.Random(seed)
    pool = machine.pool

    async def client():
        for _ in range(25):
            id, before, event = chance.choice("aaabc"), len(machine.loads), chance.random()
            request = machine.ask(id, idle_seconds=0 if event < 0.1 else None)
            if event > 0.9:
                await settle(chance.randrange(9))
                request.gone.set_result(client_gone())
            while not (request.child or request.task.done()):
                await settle(1)
            if request.child:
                assert len(machine.loads) - before <= 4  # Of the three models, and one that begins as it is admitted.
                await settle(chance.randrange(9))
                assert (request.child.id, request.child.ended.done()) == (id, False)
            request.end.set()
            await asyncio.gather(request.task, return_exceptions=event > 0.9)
            if 0.1 < event < 0.15:
                await pool.unload(pool.models[chance.choice("abc")])

    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(6))), 60)
    assert (machine.most, pool.busy) == (limit, False)
    pool.close(ApiError(503, "server_shutting_down", ""))
    await settle()
    assert pool.children == []


@in_a_loop
async def test_a_call_that_a_shutdown_ends_does_not_blame_the_model():
    pool = Machine().pool
    call = asyncio.create_task(pool.call_in_child(print))
    await settle()
    pool.close(ApiError(503, "server_shutting_down", "the server is stopping"))
    with pytest.raises(ApiError, match="is stopping"):
        await call
