import asyncio
import gc
import weakref

import pytest

from tracker.server import garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collecting(monkeypatch):
    """Runs a test's coroutine beside the collector, which takes one turn whenever the test gives way."""
    monkeypatch.setattr(garbage, "_PAUSE_SECONDS", 0)

    def run(test, count_streams=lambda: 0):
        async def both():
            collector = asyncio.create_task(garbage.collect(count_streams))
            await asyncio.sleep(0)
            await test()
            collector.cancel()

        gc.collect()
        asyncio.run(both())
        assert gc.isenabled()

    return run


def test_a_young_cycle_goes_at_once_and_an_old_one_when_the_heap_has_grown(collecting):
    async def test():
        kept = Cycle()
        young, old = weakref.ref(Cycle()), weakref.ref(kept)
        await asyncio.sleep(0)
        del kept
        await asyncio.sleep(0)
        assert young() is None and old() is not None
        kept = [Cycle() for _ in range(50_000)]
        await asyncio.sleep(0)
        assert old() is None and kept

    collecting(test)


def test_nothing_is_walked_while_a_crowd_joins_or_because_it_has(collecting):
    streams = []

    async def test():
        dropped = weakref.ref(Cycle())
        for count in (50_000, 50_000, 0, 0):
            streams.extend(Cycle() for _ in range(count))
            await asyncio.sleep(0)
        assert dropped() is not None

    collecting(test, streams.__len__)
