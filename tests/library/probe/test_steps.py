"""When the optimizers are inspected. test_training_system.py has real torch."""

import contextlib
from types import SimpleNamespace

from worker._probe.training import steps


class Optimizer:
    pass


def test_each_optimizer_is_inspected_at_its_own_powers_of_two_and_once_a_second(monkeypatch):
    clock, inspected = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(steps, "monotonic", lambda: clock.now)
    monkeypatch.setattr(steps, "plain_tensors", contextlib.nullcontext)
    counter = steps.OptimizerSteps(steps.Replicas())
    monkeypatch.setattr(counter, "_inspect", lambda known, groups: inspected.append((known.ref(), known.steps)))
    first, second = Optimizer(), Optimizer()
    for step in range(1, 10):
        clock.now = 5 if step >= 6 else 0
        counter.hear(first, None)
        if step % 3 == 0:
            counter.hear(second, None)
    assert [step for one, step in inspected if one is first] == [1, 2, 4, 6, 8]
    assert [step for one, step in inspected if one is second] == [1, 2]
    assert (counter.count, counter.optimizers) == (12, 2)
