"""A stand-in for a GPU and for NCCL, on CPUs. Importing it makes `init_process_group("nccl")` work.

It follows torch 2.13, as docs/dev/torch.md has it. tests/gpu/test_recorder.py holds it and NCCL to the same facts.

- A collective, send or receive returns at once, onto its communicator's ordered stream. Subgroups, batches and the real
  DistributedDataParallel work, over any number of launchers that share a working directory.
- A rank blocks later: in `Tensor.item`, `torch.cuda.synchronize`, a barrier, or a launch into a full queue. It spins
  there in C, with no Python frame.
- A communicator is set up by its first operation, which is counted at once but recorded only when all have come.
- A collective in a CUDA graph is counted when it is captured. A replay is neither counted nor recorded.
- The flight recorder obeys TORCH_FR_BUFFER_SIZE, and has start events under TORCH_NCCL_ENABLE_TIMING=1.
- A watchdog retires operations. When one times out or its peer has gone, it pauses as real torch does, and aborts.
  Meanwhile every rank prints torch's lines about a dump, the absent one too.
  After `break_gpu`, it rethrows that error of CUDA's at once.

It is unfaithful in these ways:

- No data moves. Every rank is taken to hold the same values, and a receive leaves its tensor alone.
- Tensors are on the CPU and compute at once. Only `torch.cuda._sleep` and communication are kernels, so `backward()`
  and copies never block. There is no CUDA context, and no driver that could wedge. support.nvml mocks NVML.
- A spin takes a quarter of a core, and sleeps in between, so /proc often gives the thread's state as S.
- The group is a Python subclass of ProcessGroup, with only the operations in backend.py.
- The recorder and the watchdog are Python. They need the GIL, so a rank that holds it is not aborted. A dump cannot
  disturb a capture, and the pickled one has only the entries. Nothing says "watchdog got stuck".
- A mismatch hangs on every rank, where NCCL may also crash or return garbage. Only after `lets_through` does a rank
  come out of one, as was seen of one rank in three on a GPU.
- All ranks are on one host, and nothing crosses a socket. The addresses in backtraces are invented.
- SIGUSR2 repairs a rank: every kernel that it has launched so far ends. That lets one job play many faults.
"""

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from support.nccl import backend, device, recorder
from support.nccl.backend import cut_link, lets_through
from support.nccl.device import launch_holding_gil
from support.nccl.watchdog import break_gpu

__all__ = ["break_gpu", "cut_link", "launch_holding_gil", "lets_through"]

distributed_c10d._NCCL_AVAILABLE = True
distributed_c10d.ProcessGroupNCCL = backend.Group
distributed_c10d.default_pg_nccl_timeout = backend.Group.Options._timeout
dist.batch_isend_irecv = backend.batch_isend_irecv
torch._C._distributed_c10d._dump_nccl_trace_json = recorder.dump_json
torch._C._distributed_c10d._dump_nccl_trace = recorder.dump_pickle

# These lie beneath torch's own Python functions, whose frames then show as they would on a GPU.
torch._C._nccl_version = lambda: 2 << 32 | 29 << 16 | 7
torch._C._nccl_version_suffix = lambda: b""
torch._C._cuda_sleep = device.sleep
torch._C._cuda_synchronize = device.synchronize
torch.cuda._lazy_init = lambda: None
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda device: -1
torch.Tensor.item = device.item
torch.cuda.CUDAGraph, torch.cuda.graph = device.Graph, device.capture
