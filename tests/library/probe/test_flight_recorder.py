"""NCCL's flight recorder, in the form that torch's source gives it, and as an H200 has dumped it."""

import json
import sys
from types import SimpleNamespace

import pytest

from support.lab import ROOT
from worker._probe.readers import collectives
from worker._probe.readers.collectives import GLOOS, NCCLS


def pending():
    wait = collectives.pending(collectives.entries_of([NCCLS, GLOOS]))
    assert wait is None or wait.pop("is_on_gpu")
    return wait


class Group:
    def rank(self):
        return 4


def entry(name, number, **more):
    fields = {"profiling_name": name, "collective_seq_id": number, "time_created_ns": number, "input_sizes": [[8]]}
    fields |= {"retired": False, "state": "scheduled", "is_p2p": "-" in name, "process_group": ["7", "tp"]}
    return {**fields, "p2p_seq_id": 0, **more}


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
    assert collectives.statuses() == {NCCLS: [("12", "10")], GLOOS: []}
    assert pending() == {"op": "all_reduce", "group": "7", "members": [4, 6], "number": 11, "shape": "[8]"}


@pytest.mark.parametrize("name", ["nccl:recv 0<-1", "nccl:send 0->1"])
def test_a_peer_is_named_by_its_rank_in_the_job(entries, name):
    entries.append(entry(name, 11))
    assert pending() == {"op": name[5:9], "peer": 6}


@pytest.mark.parametrize("is_over", [False, True])
def test_the_parts_of_a_batch_are_over_when_its_closing_entry_is(entries, is_over):
    entries += [entry("nccl:send 0->1", 3), entry("nccl:recv 0<-1", 3), entry("nccl:coalesced", 3, retired=is_over)]
    assert pending() == (None if is_over else {"op": "batch_isend_irecv", "sends_to": [6], "receives_from": [6]})


@pytest.mark.parametrize(("state", "has_started"), [("scheduled", False), ("started", True)])
def test_only_start_events_tell_whether_the_gpu_has_reached_an_operation(entries, monkeypatch, state, has_started):
    entries.append(entry("nccl:all_reduce", 11, state=state))
    assert "has_started" not in pending()
    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", "1")
    assert pending()["has_started"] is has_started


@pytest.mark.parametrize(("rank", "numbers", "waits"), [("waiting", [5, 6], True), ("absent", [4, 5], False)])
def test_the_dumps_of_a_real_gpu_are_read(entries, rank, numbers, waits):
    dump = json.loads((ROOT / f"tests/fixtures/gpu-logs/recorder-{rank}-rank.json").read_text())
    entries += [one | {"process_group": ["7", "default_pg"]} for one in dump["entries"]]
    calls = [{"op": "all_reduce", "group": "7", "number": number, "shape": "[1000]"} for number in numbers]
    assert collectives.last_calls(entries) == calls
    assert pending() == (calls[-1] | {"members": [4, 6]} if waits else None)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("_reduce_scatter_base", "reduce_scatter"),
        ("all_gather_into_tensor_coalesced", "all_gather"),
        ("allreduce_coalesced", "all_reduce"),
        ("all_reduce_barrier", "barrier"),
    ],
)
def test_an_operation_has_the_name_that_the_user_calls_it_by(entries, name, op):
    entries.append(entry(f"nccl:{name}", 11))
    assert pending()["op"] == op
