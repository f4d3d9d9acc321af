"""A script that would train alone under JAX or XGBoost is named before it runs."""

import pytest

from tracker.agent.setup import bare_calls
from worker._common import console


@pytest.mark.parametrize(
    ("code", "seats", "has_peers", "words"),
    [
        ("import jax\njax.distributed.initialize()", 2, False, "train.py:2: a bare jax.distributed.initialize()"),
        ("jax.distributed.initialize()", 1, True, ""),
        ("jax.distributed.initialize(address, 2, rank)", 2, True, ""),
        ("# jax.distributed.initialize()", 2, True, ""),
        ("jax.distributed.initialize()\nprint 'old'", 2, True, ""),
        ("\ufeffwith xgb.collective.CommunicatorContext():\r\n  pass", 1, True, "with worker.xgboost.communicator():"),
        ("with CommunicatorContext(): pass", 1, False, ""),
        ("import worker.xgboost\nif alone: CommunicatorContext()", 2, True, ""),
        ("with CommunicatorContext(**arguments): pass", 2, True, ""),
    ],
)
def test_a_bare_call_is_named_only_where_it_cannot_work(lab, capfd, code, seats, has_peers, words):
    (script := lab.folder / "train.py").write_bytes(code.encode())
    try:
        bare_calls.check(["python", "-u", str(script)], seats, has_peers)
        console.drain()
        said = capfd.readouterr().err
        assert "xgboost" not in said
    except ValueError as error:
        said = str(error)
    assert words in said and bool(said) == bool(words)


def test_jax_is_refused_where_it_would_take_the_launchers_for_its_processes(lab, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    with pytest.raises(ValueError, match=r"call worker\.jax\.initialize"):
        bare_calls.check([str(lab.plain("jax.distributed.initialize()"))], 8, False)
