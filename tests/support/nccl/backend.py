"""What torch takes for ProcessGroupNCCL."""

import datetime
import itertools
import time

import torch
import torch.distributed as dist

from support.nccl import device, recorder, watchdog
from support.nccl.device import AWAIT, SET, frameless, frameless_method
from support.nccl.fabric import Fabric

_FOREVER = device.pause(10**12)
_local_ids = itertools.count()
_fabric = None
_is_link_cut = _lets_through = False


def cut_link():
    """The next operation that this rank launches starts, and never ends."""
    global _is_link_cut
    _is_link_cut = True


def lets_through():
    """The next operation that this rank launches ends, whatever its peers have called."""
    global _lets_through
    _lets_through = True


class Work(dist.Work):
    def __init__(self, end, tensors):
        super().__init__()
        self._end, self._tensors = end, tensors

    def wait(self, timeout=None):
        if self._end:
            device.current.wait_for(self._end)
        return True

    def is_completed(self):
        return self._end.has_happened

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class Group(dist.ProcessGroup):
    class Options:
        """torch fills in the rest."""

        _timeout = datetime.timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        global _fabric
        super().__init__(rank, size)
        self.local_id, self.uid = next(_local_ids), options.group_name
        self.description = "undefined" if self.local_id else "default_pg"
        self.ranks = list(options.global_ranks_in_group or range(size))
        self.timeout_ms = int(options._timeout.total_seconds() * 1000)
        self.collectives = self.transfers = self.operations = 0
        self.last = {"enqueued": -1, "started": -1, "completed": -1}
        self._store = store
        self._streams = {}
        if not _fabric:
            _fabric = Fabric(store, rank)
            watchdog.start(_fabric, self)

    def getBackendName(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.collectives

    def _set_sequence_number_for_group(self):
        pass

    @frameless_method
    def shutdown(self):
        for stream in self._streams.values():
            yield stream.record().wait()

    @frameless_method
    def allreduce(self, tensors, opts=None):
        if opts is None or opts.reduceOp == dist.ReduceOp.SUM:
            tensors[0].detach().mul_(self.size())
        return self._collective("all_reduce", "ALLREDUCE", tensors)

    @frameless_method
    def broadcast(self, tensors, opts=None):
        return self._collective("broadcast", "BROADCAST", tensors)

    @frameless_method
    def allgather(self, outputs, tensors, opts=None):
        for output in outputs[0]:
            output.copy_(tensors[0])
        return self._collective("all_gather", "ALLGATHER", tensors)

    @frameless_method
    def _reduce_scatter_base(self, output, tensor, opts=None):
        return self._collective("_reduce_scatter_base", "_REDUCE_SCATTER_BASE", [tensor])

    @frameless_method
    def allgather_into_tensor_coalesced(self, outputs, tensors, opts=None):
        return self._collective("all_gather_into_tensor_coalesced", "COALESCED", tensors)

    @frameless_method
    def barrier(self, opts=None):
        work = yield from self._collective("all_reduce_barrier", "ALLREDUCE", [torch.zeros(1)])
        yield work._end.wait()
        return work

    @frameless_method
    def send(self, tensors, peer, tag):
        return self._transfer(tensors, peer, is_send=True)

    @frameless_method
    def recv(self, tensors, peer, tag):
        return self._transfer(tensors, peer, is_send=False)

    def batch(self, operations):
        """Each send and receive gets an entry that never retires. Only the closing entry stands for the kernel."""
        stream = yield from self._communicator(self.ranks)
        self.transfers += 1
        channels = []
        for one in operations:
            self.operations += 1
            name, channel = self._route(one.group_peer, is_send=one.op is dist.isend)
            recorder.Entry(self, name, [one.tensor], is_p2p=True)
            channels.append(channel)
        entry = recorder.Entry(self, "coalesced", [])
        return (yield from self._enqueue(stream, channels, entry, self.transfers, "COALESCED", []))

    def _collective(self, name, kind, tensors):
        self.collectives += 1
        self.operations += 1
        stream = yield from self._communicator(self.ranks)
        channels = [(f"{self.uid} {kind} {tensors[0].numel()}", self.ranks)]  # Calls that differ never meet.
        if graph := device.Graph.being_captured:
            graph.kernels.append(lambda: _kernel(channels)[0])
            return Work(None, tensors)
        entry = recorder.Entry(self, name, tensors)
        return (yield from self._enqueue(stream, channels, entry, self.collectives, kind, tensors))

    def _transfer(self, tensors, peer, is_send):
        self.transfers += 1
        self.operations += 1
        name, channel = self._route(peer, is_send)
        stream = yield from self._communicator(sorted(channel[1]), purpose="pair")
        entry = recorder.Entry(self, name, tensors, is_p2p=True)
        return (yield from self._enqueue(stream, [channel], entry, self.transfers, name[:4].upper(), tensors))

    def _route(self, peer, is_send):
        ends = [self.ranks[self.rank()], self.ranks[peer]]
        name = f"send {self.rank()}->{peer}" if is_send else f"recv {self.rank()}<-{peer}"
        return name, (f"{self.uid} {ends if is_send else ends[::-1]}", ends)

    def _communicator(self, ranks, purpose="group"):
        """Gives its stream. To set it up, ranks get an id from the first of them, and then wait for each other."""
        if (key := f"{self.uid} {purpose} {ranks}") not in self._streams:
            arrivals = _fabric.next_meeting(key, ranks)
            arrivals[_fabric.rank].cell.value = 1
            seconds = self._store.timeout.total_seconds()
            yield arrivals[ranks[0]].wait(seconds=seconds, spins=False)
            if not arrivals[ranks[0]].has_happened:
                raise dist.DistBackendError(
                    f"[{self.rank()}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d "
                    "key-value store by key '0', but store->get('0') got error: "
                    f"wait timeout after {seconds * 1000:.0f}ms, keys: /default_pg/0//{self.uid}//cuda//0\n"
                    "Exception raised from doWait at /pytorch/torch/csrc/distributed/c10d/TCPStore.cpp:597 "
                    "(most recent call first):\n"
                    "frame #0: <unknown function> + 0xd0f4 (0x7f3bca9d5df4 in libtorch_cpu.so)\n"
                    ". This may indicate a possible application crash on rank 0 or a network set up issue."
                )
            for arrival in arrivals.values():
                yield arrival.wait()
            self._streams[key] = device.Stream()
        return self._streams[key]

    def _enqueue(self, stream, channels, entry, number, kind, tensors):
        instructions, arrivals = _kernel(channels)
        stream.wait_for(device.current.record())
        entry.start, entry.end = yield from stream.launch(instructions)
        elements = sum(tensor.numel() for tensor in tensors)
        watchdog.watch(watchdog.Operation(self, entry, number, kind, elements, arrivals, time.monotonic()))
        return Work(entry.end, tensors)


@frameless
def batch_isend_irecv(operations):
    """torch coalesces only for a backend in C++."""
    return [(yield from operations[0].group.batch(operations))]


def _kernel(channels):
    """The instructions to arrive on each channel and wait for its other ranks, and the arrivals that they wait for."""
    global _is_link_cut, _lets_through
    arrivals = [pair for name, ranks in channels for pair in _fabric.next_meeting(name, ranks).items()]
    instructions = [event.instruction(SET) for rank, event in arrivals if rank == _fabric.rank]
    if _lets_through:
        _lets_through = False
        return instructions, []
    instructions += [event.instruction(AWAIT) for _, event in arrivals]
    if _is_link_cut:
        instructions.append(_FOREVER)
        _is_link_cut = False
    return instructions, arrivals
