"""What docs/dev/torch.md says of NCCL. On a GPU this checks the docs, and elsewhere that the stand-in keeps to them."""

import json
from importlib.metadata import version

import pytest

from benchmarks.hang_table import RECORDER_OFF, RECORDER_ON, START_EVENTS

KEYS = {
    **dict.fromkeys(("record_id", "pg_id", "collective_seq_id", "p2p_seq_id", "op_id", "timeout_ms"), int),
    **dict.fromkeys(("time_created_ns", "time_discovered_started_ns", "time_discovered_completed_ns"), int),
    **dict.fromkeys(("process_group", "input_sizes", "output_sizes", "input_dtypes", "output_dtypes"), list),
    "profiling_name": str,
    "state": str,
    "retired": bool,
    "is_p2p": bool,
}


@pytest.fixture
def observe(lab, run):
    def observed(variables):
        run(["-n", 2, "--no-probe"], "nccl_facts.py", **variables).ends()
        facts = json.loads((lab.folder / "facts.json").read_text())
        check_what_needs_no_recorder(facts)
        return facts

    return observed


def check_what_needs_no_recorder(facts):
    assert facts["innermost"] == "step"  # Which has called item(), and is past all_reduce.
    assert facts["queue"] == {"others_ran": False, "has_drained": True}
    batch = int(version("torch").startswith("2.5."))  # Only there does a batch count as a collective.
    moments = "after step", "waiting", "after exchange", "captured", "after replay_a_graph"
    assert [facts[moment]["count"] for moment in moments] == [1, 2, 2 + batch, 3 + batch, 3 + batch]


def test_with_the_recorder_on(observe):
    facts = observe(RECORDER_ON)
    last = {"last_enqueued_collective": "2", "last_started_collective": "-1", "last_completed_collective": "1"}
    assert facts["waiting"]["status"]["pg_status"] == {"0": last}
    assert "entries" not in facts["waiting"]["status"]

    (pending,) = facts["waiting"]["active"]["entries"]
    assert {key: type(pending[key]) for key in KEYS} == KEYS
    assert (pending["profiling_name"], pending["collective_seq_id"]) == ("nccl:all_reduce", 2)
    assert (pending["state"], pending["retired"]) == ("scheduled", False)
    assert (pending["process_group"], pending["input_sizes"]) == (["0", "default_pg"], [[1000]])

    batch = facts["after exchange"]["all"]["entries"][2:]
    assert [(one["profiling_name"], one["is_p2p"], one["state"], one["retired"]) for one in batch] == [
        ("nccl:send 0->1", True, "scheduled", False),
        ("nccl:recv 0<-1", True, "scheduled", False),
        ("nccl:coalesced", False, "completed", True),
    ]
    assert facts["after replay_a_graph"]["all"]["entries"] == facts["after exchange"]["all"]["entries"]


def test_with_start_events(observe):
    waiting = observe(RECORDER_ON | START_EVENTS)["waiting"]
    assert [entry["state"] for entry in waiting["all"]["entries"]] == ["completed", "started"]
    assert ["duration_ms" in entry for entry in waiting["all"]["entries"]] == [True, False]


def test_with_the_recorder_off(observe):
    dump = observe(RECORDER_OFF)["waiting"]["all"]
    assert dump["pg_status"] == {}
    assert "entries" not in dump
