"""NCCL's flight recorder, with the keys and types of torch's JSON dump."""

import collections
import itertools
import json
import os
import pickle
import sys
import threading
import time
import traceback

SIZE = int(os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE") or 2000)
HAS_START_EVENTS = os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"

_entries = collections.deque(maxlen=SIZE)
_groups = {}
_ids = itertools.count()


class Entry:
    def __init__(self, group, name, tensors, is_p2p=False):
        self.start = self.end = None
        """The sends and receives of a batch never get these."""
        sizes = [list(tensor.shape) for tensor in tensors]
        types = [tensor.type().removeprefix("torch.").removesuffix("Tensor") for tensor in tensors]
        stack = traceback.walk_stack(sys._getframe()) if SIZE else ()
        places = [(frame.f_code, line) for frame, line in stack if "/support/nccl/" not in frame.f_code.co_filename]
        self.frames = [{"name": code.co_name, "filename": code.co_filename, "line": line} for code, line in places]
        self.fields = {
            "record_id": next(_ids),
            "pg_id": group.local_id,
            "process_group": [group.uid, group.description],
            "collective_seq_id": group.collectives,
            "p2p_seq_id": group.transfers,
            "op_id": group.operations,
            "profiling_name": f"nccl:{name}",
            "is_p2p": is_p2p,
            "input_sizes": sizes,
            "input_dtypes": types,
            "output_sizes": sizes,
            "output_dtypes": types,
            "thread_id": str(threading.get_ident()),
            "thread_name": "python",
            "time_created_ns": time.time_ns(),
            "time_discovered_started_ns": 0,
            "time_discovered_completed_ns": 0,
            "timeout_ms": group.timeout_ms,
            "state": "scheduled",
            "retired": False,
        }
        if SIZE:  # With the recorder off, the status is empty too.
            _entries.append(self)
            _groups[group.local_id] = group

    def query(self):
        for state, event in (("started", self.start if HAS_START_EVENTS else None), ("completed", self.end)):
            if event and event.has_happened and not self.fields[key := f"time_discovered_{state}_ns"]:
                self.fields |= {"state": state, key: time.time_ns()}
        return self.fields

    def retire(self):
        fields = self.query()
        fields["retired"] = True
        if HAS_START_EVENTS:
            fields["duration_ms"] = (fields["time_discovered_completed_ns"] - fields["time_created_ns"]) / 1e6


def dump_pickle(includeCollectives=None, includeStackTraces=None, onlyActive=None):
    entries = [entry.query() | {"frames": entry.frames} for entry in list(_entries)]
    return pickle.dumps({"entries": [one for one in entries if not (onlyActive and one["state"] == "completed")]})


def dump_json(includeCollectives=None, onlyActive=None):
    groups = list(_groups.values())
    dump = {
        "version": "2.10",
        "comm_lib_version": "2.29.7" if groups else "",
        "nccl_comm_state": {},
        "pg_config": {one.uid: {"name": one.uid, "desc": one.description, "ranks": str(one.ranks)} for one in groups},
        "pg_status": {
            str(one.local_id): {f"last_{stage}_collective": str(number) for stage, number in one.last.items()}
            for one in groups
        },
    }
    if includeCollectives is not False:
        entries = [entry.query() for entry in list(_entries)]
        if entries := [fields for fields in entries if not (onlyActive and fields["state"] == "completed")]:
            dump["entries"] = entries
    return json.dumps(dump).encode()
