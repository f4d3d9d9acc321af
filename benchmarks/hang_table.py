"""Every hang that we stage, and what the tracker must make of it.

With REAL_GPU=1, the suites `nccl` and `nccl-off` run on real NCCL, and not on the stand-in.
"""

import os
from dataclasses import replace
from functools import partial

from benchmarks.hang_model import CULPRIT, NOBODY, REPAIR, ROOT, Case, Job, Kind, When

IS_GPU_REAL = os.environ.get("REAL_GPU") == "1"
NCCL_VARIABLES = (
    {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    if IS_GPU_REAL
    else {"NCCL_STAND_IN": 1, "PYTHONPATH": f"{ROOT}/tests:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
)
RECORDER_ON = {"TORCH_FR_BUFFER_SIZE": 2000, "TORCH_NCCL_TRACE_BUFFER_SIZE": 2000}
RECORDER_OFF = dict.fromkeys(RECORDER_ON, 0)
START_EVENTS = {"TORCH_NCCL_ENABLE_TIMING": 1}
WATCHDOG = {"TORCH_TIMEOUT": 8, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 250}
MPICH = ROOT / ".venv-mpich"

failure = partial(Case, kind=Kind.FAILURE, release=())
healthy = partial(Case, kind=Kind.HEALTHY, killed=When.TENFOLD, release=(), may_guess=True)
never_stalls = partial(healthy, names=(NOBODY,), reported=When.NEVER, killed=When.NEVER)
# A few ranks stand idle, the rest spin in one place, and nothing proves that they wait.
guess = partial(Case, may_guess=True, killed=When.TENFOLD)
printing = partial(Case, names=(NOBODY,), may_guess=True, killed=When.NEVER)


def not_known(case: Case) -> Case:
    """The same fault, where all that shows is that every rank spins in one place."""
    return replace(case, names=(NOBODY,), line="", says="not known", reported=When.TENFOLD, killed=When.NEVER)


def gloo(name: str, *cases: Case, launchers: tuple[int, ...] = (2, 1), **variables: object) -> Job:
    return Job("gloo", name, "faulty_torch.py", cases, variables, launchers)


def nccl(suite: str, name: str, *cases: Case, **variables: object) -> Job:
    if IS_GPU_REAL:
        cases = tuple(replace(case, release=()) if case.release == REPAIR else case for case in cases)
    recorder = RECORDER_OFF if suite == "nccl-off" else RECORDER_ON
    return Job(suite, name, "faulty_nccl.py", cases, NCCL_VARIABLES | recorder | variables)


GLOO = (
    gloo(
        "stalls",
        Case("sleep", "A sleep", line="sleep"),
        Case("lock", "A lock", line="lock"),
        Case("gil", "The GIL held", line="gil"),
        Case("stop", "SIGSTOP", line="stop"),
        Case("subgroup", "Stuck in a subgroup", line="subgroup"),
        Case("ring", "Stuck in a ring of send and recv", line="ring"),
        Case(
            "mesh",
            "In a mesh of 2 by 2, rank 1 skips backward",
            culprit=1,
            names=(CULPRIT, frozenset({0, 1})),
            line="mesh",
            other_sides_line="mesh's backward",
            release=(),
        ),
        launchers=(2, 2),
    ),
    gloo(
        "whole-job",
        printing("retrying", 'Every rank prints "retrying"', line="retrying", says="bucket is busy"),
        printing("chatter", "All block while a daemon thread prints", line="chatter", says="still alive"),
        Case("stale_lock", "A stale lock of cpp_extension", names=(NOBODY,), line="stale_lock", says="fused_op/lock"),
        Case("ddp", "Stuck in DDP", line="ddp"),
        Case("loader", "A stuck DataLoader worker", line="loader", other_line="in the loader", release=()),
    ),
    gloo(
        "healthy",
        healthy("slow_import", "A slow import", names=None),
        healthy("checkpoint", "A long checkpoint"),
        healthy("evaluation", "An evaluation on one rank"),
        never_stalls("slow_rank", "A slow rank"),
        healthy("debugger", "A rank at a breakpoint", killed=When.NEVER, typed="continue\n"),
        Case("mismatch", "A mismatched collective", line="mismatch", release=()),
    ),
    gloo(
        "init",
        Case(
            "init",
            "Stuck before `init_process_group`",
            line="init",
            once_it_says="init_process_group",  # The others do not wait until they have imported torch.
            killed=When.TENFOLD,
        ),
        Case("sleep", "A sleep, until it is killed", line="sleep"),
    ),
    gloo("raises", failure("raises", "A raise with slow clean-up", line="raises", says="ValueError: bad shard")),
    gloo("exits", failure("exits", "An early exit with status 0", says="left early")),
    gloo(
        "timeout",
        failure("lock", "A lock, until torch times out", line="lock", says="RuntimeError: Timed out waiting"),
        launchers=(1, 1),
        TORCH_TIMEOUT=15,
    ),
    replace(
        gloo(
            "old-torch",
            Case("subgroup", "Stuck in a subgroup, on torch 2.5", line="subgroup"),
            Case("ring", "Stuck in a ring of send and recv, on torch 2.5", line="ring"),
            Case("sleep", "A sleep, on torch 2.5", line="sleep"),
        ),
        python=str(ROOT / ".venv-old-torch/bin/python"),
    ),
)

_NO_LINK = "it takes a firewall to cut a link between ranks"
LOADER = Case("loader", "A stuck loader", line="load_batch")
ABSENT = (
    Case("gil", "A stuck loader, and a waiter that holds the GIL in a launch", line="load_batch"),
    Case("irecv", "A stuck rank with an early `irecv`", line="load_batch"),
    Case("subgroup", "Stuck in a subgroup", line="load_batch"),
    guess("graph", "Stuck between replays of a CUDA graph", line="load_batch"),
    Case("kernelsync", "A hung kernel, and `synchronize`", line="kernelsync", killed=When.TENFOLD, release=REPAIR),
)
DDP = Case("ddp", "Stuck in DDP", line="load_batch")
PP = Case("pp", "Stuck in a ring of `batch_isend_irecv`", line="load_batch")
KERNEL = Case("kernel", "A hung kernel", names=(CULPRIT, NOBODY), says="GPU", may_guess=True, release=REPAIR)
MISMATCH = Case(
    "mismatch",
    "A mismatched collective",
    line="step",
    says="broadcast",
    release=REPAIR,
    not_on_a_gpu="NCCL need not hang on it",
)
dead_link = partial(Case, names=(NOBODY,), says="network", may_guess=True, release=REPAIR, not_on_a_gpu=_NO_LINK)
HEALTHY_ON_GPUS = (
    never_stalls("gpu_bound", "GPU-bound steps, queued far ahead"),
    healthy("compile_all", "A long compile on every rank", names=(NOBODY,), reported=When.TENFOLD, killed=When.NEVER),
    healthy("compile_one", "A long compile on one rank"),
    healthy("checkpoint", "A long checkpoint"),
    healthy("upload", "An upload over a socket"),
    healthy("prints", "A rank prints its progress"),
    healthy("calls_store", "A rank calls the store"),
    never_stalls("independent", "Long independent work on every rank"),
)
TIMED_OUT = failure("loader", "A stuck loader, until the watchdog fires", line="load_batch")
LEAVES = failure("leaves", "A rank leaves with status 0")

on, off = partial(nccl, "nccl"), partial(nccl, "nccl-off")
NCCL = (
    on(
        "stalls",
        LOADER,
        *ABSENT,
        KERNEL,
        MISMATCH,
        Case("shape", "A tensor of another shape", line="step", says="shape", release=REPAIR),
        dead_link("link", "A dead link"),
        PP,  # From here on, the recorder holds entries that never retire.
        dead_link("pplink", "A dead link after `batch_isend_irecv`"),
        DDP,
    ),
    on("healthy", *HEALTHY_ON_GPUS),
    on(
        "start-events",
        Case("kernel", "A hung kernel, with start events", line="step", killed=When.TENFOLD, release=REPAIR),
        dead_link("link", "A dead link, with start events"),
        **START_EVENTS,
    ),
    on("watchdog", TIMED_OUT, **WATCHDOG),
    on("watchdog-record", replace(TIMED_OUT, title=f"{TIMED_OUT.title}, under `@record`"), **WATCHDOG, RECORD=1),
    on("leaves-record", replace(LEAVES, title=f"{LEAVES.title}, under `@record`"), **WATCHDOG, RECORD=1),
    on("uniqueid", failure("uniqueid", "The others miss `ncclUniqueId`", culprit=0, line="load_batch"), **WATCHDOG),
    on("link", dead_link("link", "A dead link, until the watchdog fires", kind=Kind.FAILURE, release=()), **WATCHDOG),
    off(
        "stalls",
        replace(LOADER, says="TORCH_FR_BUFFER_SIZE|TORCH_NCCL_TRACE_BUFFER_SIZE"),
        *ABSENT,
        guess(PP.name, PP.title, line=PP.line),
        not_known(KERNEL),
        DDP,
    ),
    off("healthy", *HEALTHY_ON_GPUS),
    off("watchdog", TIMED_OUT, **WATCHDOG),
    off("leaves", LEAVES, **WATCHDOG),
)

mpi = partial(Job, "mpi", script_name="faulty_mpi.py", launchers=(1, 1, 1))
MPI = (
    mpi(
        "open-mpi",
        cases=(guess("sleep", "A sleep under Open MPI", line="sleep"), healthy("checkpoint", "A long checkpoint")),
        mpirun=("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    ),
    mpi(
        "mpich",
        cases=(guess("sleep", "A sleep under MPICH", line="sleep"),),
        variables={"MPI4PY_LIBMPI": MPICH / "lib/libmpi.so.12", "UCX_TLS": "self,sm"},
        mpirun=(MPICH / "bin/mpirun",),
    ),
)

PIPELINE = Job(
    "pipeline",
    "gloo",
    "faulty_pipeline.py",
    (
        never_stalls("flows", "`torch.distributed.pipelining`, with one slow stage"),
        Case("stage", "`torch.distributed.pipelining`, with one stage stuck", line="stage"),
        Case(
            "skipped_send",
            "A send of `batch_isend_irecv` is skipped",
            culprit=1,
            names=(frozenset({1, 2}), frozenset({0, 1, 2})),  # Nothing tells with whom gloo's `work.wait()` waits.
            line="transfer",
            may_guess=True,
            release=(),
        ),
    ),
)

framework = partial(Job, "frameworks", launchers=(3,))
FRAMEWORKS = (
    framework(
        "rpc",
        "stuck_rpc.py",
        (guess("sleep", "A sleep under torch RPC", line="stuck", release=()),),
        {"TP_SOCKET_IFNAME": "lo"},
    ),
    framework(
        "lightning",
        "stuck_lightning.py",
        (
            Case("sleep", "A sleep under Lightning", line="stuck"),
            Case(
                "short_data",
                "Lightning, where one rank's data ends early",
                line="epoch's end",
                # The others stand inside Lightning, beneath no line of the user's but the call of fit.
                says=r"(?s)(?=.*length)(?=.*(training_epoch_loop\.py|lightning\.py:\d+ in <module>))",
                may_guess=True,
                release=(),
            ),
        ),
    ),
    framework(
        "trainer",
        "stuck_trainer.py",
        (Case("sleep", "A sleep under the transformers Trainer", line="stuck", release=()),),
        {"HF_HUB_OFFLINE": 1},
        launchers=(2,),
    ),
    framework(
        "jax",
        "stuck_jax.py",
        (
            guess("polling", "A sleep under JAX, with a thread that polls", line="stuck"),
            guess("sleep", "A sleep under JAX", line="stuck"),
        ),
        {"JAX_PLATFORMS": "cpu"},
    ),
    framework("xgboost", "stuck_xgboost.py", (Case("sleep", "A sleep under XGBoost", line="stuck", release=()),)),
)

JOBS = (*GLOO, *NCCL, *MPI, PIPELINE, *FRAMEWORKS)


def can_stage(case: Case) -> bool:
    return not (IS_GPU_REAL and case.not_on_a_gpu)
