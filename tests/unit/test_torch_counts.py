"""NCCL's flight recorder, in the form that torch's source gives it. This has not run against a GPU."""

import json
import sys
from types import SimpleNamespace

import pytest

from worker._probe.readers import flight_recorder


class Group:
    def rank(self):
        return 4


def entry(name, number, **more):
    fields = {"profiling_name": name, "collective_seq_id": number, "time_created_ns": number, "input_sizes": [[8]]}
    return {"retired": False, "state": "scheduled", "is_p2p": False, "process_group": ["7", "tp"], **fields, **more}


@pytest.fixture
def entries(monkeypatch):
    recorded, group = [], Group()
    status = {"1": {"last_enqueued_collective": "12", "last_completed_collective": "10"}}
    native = SimpleNamespace(
        _dump_nccl_trace_json=lambda *flags: json.dumps({"pg_status": status, "entries": recorded}).encode(),
        _dump_fr_trace_json=lambda *flags: b"{}",
    )
    world = SimpleNamespace(default_pg=group, pg_names={group: "7"}, pg_group_ranks={group: {4: 0, 6: 1}})
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", native)
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", SimpleNamespace(_world=world))
    return recorded


def test_the_oldest_operation_that_the_device_has_not_completed_is_the_wait(entries):
    entries += [entry("nccl:barrier", 10, state="completed"), entry("nccl:all_reduce", 11), entry("nccl:broadcast", 12)]
    assert flight_recorder.completions() == (["10"], True)
    assert flight_recorder.pending() == {
        "op": "all_reduce",
        "group": "7",
        "members": [4, 6],
        "number": 11,
        "shape": "[[8]]",
    }


@pytest.mark.parametrize("name", ["nccl:recv 0<-1", "nccl:send 0->1"])
def test_a_peer_is_named_by_its_rank_in_the_job(entries, name):
    entries.append(entry(name, 11, is_p2p=True))
    assert flight_recorder.pending() == {"op": name[5:9], "peer": 6}
