"""The launcher's loop, its tasks, and its one way to run a program."""

import asyncio
import gc
import subprocess

import pytest

from support.lab import eventually, is_alive
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Program, Runner, run_now
from tracker.tasks import Tasks, in_thread
from worker._common import console


def test_the_status_of_a_process_that_other_code_has_started_is_left_for_it():
    loop = Loop()

    async def main():
        with Runner(loop) as runner:
            others = subprocess.Popen(["sh", "-c", "exit 3"])
            await loop.until(lambda: not is_alive(others.pid))
            return await runner.run(Program(["sh", "-c", "exit 5"]), print, 60), others.wait()

    assert loop.run(main()) == (5, 3)


def test_a_failure_that_nobody_awaits_is_told_and_ends_nothing(capfd):
    loop = Loop()

    async def main():
        failing = in_thread(lambda: 1 / 0)
        await loop.until(failing.done)
        del failing
        gc.collect()
        await asyncio.sleep(0.01)
        return "went on"

    assert loop.run(main()) == "went on"
    console.drain()
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_callback_that_raises_ends_the_loop_instead_of_hanging_it():
    loop = Loop()
    loop.events.call_soon(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.run(loop.until(lambda: False))


def test_no_task_outlives_its_block():
    async def main():
        async with Tasks(print) as tasks:
            early = tasks.spawn(asyncio.sleep(600))
        late = tasks.spawn(asyncio.sleep(600))
        await asyncio.wait([late])
        return early.cancelled(), late.cancelled()

    assert asyncio.run(main()) == (True, True)


def test_nothing_of_a_program_is_left_not_even_in_another_process_group():
    lines = []
    script = "timeout 600 sh -c 'echo $$; exec sleep 600' > pid & until [ -s pid ]; do sleep 0.01; done; cat pid"
    assert run_now(Program(["sh", "-c", f'cd "$HOME"; {script}']), lines.extend, 60) == 0
    eventually(lambda: not is_alive(int(lines[0])))


def test_collecting_an_old_loop_leaves_a_later_ones_signals_alone():
    gc.disable()
    try:
        assert run_now(Program(["true"]), print, 60) == 0
        assert run_now(Program(["sh", "-c", "echo; sleep 0.2"]), lambda lines: gc.collect(), 10) == 0
    finally:
        gc.enable()
