"""Every hang that we stage, and what the tracker must make of it.

With REAL_GPU=1, the suites `nccl`, `nccl-off` and `ordinary` run on real NCCL, and not on the stand-in or gloo.
"""

import os
from dataclasses import replace
from functools import partial
from typing import Any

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
WATCHDOG = {"TORCH_TIMEOUT": 8, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1000}
MPICH = ROOT / ".venv-mpich"

failure = partial(Case, kind=Kind.FAILURE, release=())
healthy = partial(Case, kind=Kind.HEALTHY, reported=When.TENFOLD, killed=When.TENFOLD, release=(), may_guess=True)
# Nothing tells these from a hang, so they are an alarm. But they are not killed on time.
like_a_hang = partial(healthy, reported=When.ON_TIME)
out_of_step = partial(failure, names=(NOBODY,), says="out of step", may_guess=True)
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
        Case(
            "loader",
            "A stuck DataLoader worker",
            line="in the loader",
            other_line="loader",
            says="DataLoader",
            release=(),
        ),
    ),
    gloo(
        "healthy",
        like_a_hang("slow_import", "A slow import", names=None),
        healthy("checkpoint", "A long checkpoint"),
        like_a_hang("evaluation", "An evaluation on one rank"),
        never_stalls("slow_rank", "A slow rank"),
        like_a_hang("debugger", "A rank at a breakpoint", killed=When.NEVER, typed="continue\n"),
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
    gloo(
        "garbled",
        out_of_step(
            "garbled", "One rank averages a metric, and gloo aborts", line="garbled", other_line="the gradients"
        ),
    ),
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
    line="the call",
    says="broadcast",
    release=REPAIR,
    not_on_a_gpu="NCCL need not hang on it",
)
mismatch = partial(Case, release=REPAIR)
unsure = partial(guess, other_line="step", release=REPAIR, not_on_a_gpu=MISMATCH.not_on_a_gpu)
dead_link = partial(
    Case,
    names=(NOBODY,),
    says="no rank is missing, and the cause is not known",
    may_guess=True,
    release=REPAIR,
    not_on_a_gpu=_NO_LINK,
)
HEALTHY_ON_GPUS = (
    never_stalls("gpu_bound", "GPU-bound steps, queued far ahead"),
    healthy("compile_all", "A long compile on every rank", names=(NOBODY,), reported=When.TENFOLD, killed=When.NEVER),
    like_a_hang("compile_one", "A long compile on one rank"),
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
        Case("shape", "A tensor of another shape", line="the call", says="shape", release=REPAIR),
        dead_link("link", "A dead link"),
        PP,  # From here on, the recorder holds entries that never retire.
        dead_link("pplink", "A dead link after `batch_isend_irecv`"),
        DDP,
    ),
    on(
        "mismatches",
        mismatch("shape_goes_on", "Another shape, and one rank goes on", says=r"all_reduce of shape \[8388608\]"),
        mismatch("gather", "`all_gather` of unequal tensors", says=r"all_gather of shape \[8, 4000\].*\[8, 20\]"),
        mismatch(
            "lone_gather",
            "One rank gathers FSDP's state",
            line="lone_gather",
            other_line="the gradients",
            says="in all_gather at .* in reduce_scatter at",
            not_on_a_gpu=MISMATCH.not_on_a_gpu,
        ),
    ),
    on("healthy", *HEALTHY_ON_GPUS),
    on("goes-on", replace(TIMED_OUT, name="goes_on", title="A victim of the watchdog cleans up"), **WATCHDOG, RECORD=1),
    on(
        "start-events",
        Case("kernel", "A hung kernel, with start events", line="the call", killed=When.TENFOLD, release=REPAIR),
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
        *(replace(case, may_guess=True) if case.name == "kernelsync" else case for case in ABSENT),
        guess(PP.name, PP.title, line=PP.line),
        not_known(KERNEL),
        DDP,
    ),
    off("uneven", unsure("uneven", "One rank's data ends early", line="uneven")),
    off("lone-save", unsure("lone_save", "One rank calls a collective save", line="lone_save")),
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
        "rpc-stop",
        "stuck_rpc.py",
        (Case("stop", "SIGSTOP under torch RPC", says="stopped by a signal", release=()),),
        {"TP_SOCKET_IFNAME": "lo"},
    ),
    framework(
        "lightning-log",
        "stuck_lightning.py",
        (
            Case(
                "lone_log",
                "One rank logs with `sync_dist`",
                culprit=0,
                names=(frozenset({0, 1}),),
                line="lone_log",
                says="do not match.* within lightning/.* in backward",
                release=(),
            ),
        ),
        launchers=(2,),
    ),
    framework(
        "trainer-worker",
        "stuck_trainer.py",
        (Case("worker", "A sleep in the Trainer's loader", line="stuck", says="DataLoader", release=()),),
        {"HF_HUB_OFFLINE": 1},
        launchers=(2,),
    ),
    framework(
        "jax-pair",
        "stuck_jax.py",
        (guess("waiter_polls", "A sleep under JAX, whose one peer has a thread that polls", line="stuck"),),
        {"JAX_PLATFORMS": "cpu"},
        launchers=(2,),
    ),
    framework(
        "jax-save",
        "stuck_jax.py",
        (Case("lone_save", "One process of JAX saves", culprit=0, line="lone_save", may_guess=True, release=()),),
        {"JAX_PLATFORMS": "cpu"},
    ),
    framework(
        "xgboost-evals", "stuck_xgboost.py", (out_of_step("evals", "One worker passes no `evals`", line="train"),)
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
            Case("sleep", "A sleep under JAX", line="stuck"),
        ),
        {"JAX_PLATFORMS": "cpu"},
    ),
    framework("xgboost", "stuck_xgboost.py", (Case("sleep", "A sleep under XGBoost", line="stuck", release=()),)),
)


def plain(case: Case, ranks: int) -> Job:
    return Job("plain", case.name, "faulty_plain.py", (replace(case, release=()),), launchers=(ranks,))


PLAIN = (
    plain(Case("alone", "The only rank prints steps, and then sleeps", line="alone"), 1),
    plain(Case("thread", "The thread that trains hangs", line="thread"), 1),
    plain(Case("polls", "The only rank polls for a file that never comes", line="polls"), 1),
    plain(Case("spawn", "A child of `mp.spawn` hangs", line="spawn", says="wait.* for it in all_reduce"), 1),
    plain(Case("tasks", "A task of asyncio hangs", line="tasks", may_guess=True), 3),
    plain(
        Case(
            "rollout",
            "A trainer waits for a rollout server, whose thread hangs",
            culprit=0,
            line="asks",
            other_line="rollout",
            says="waits on a socket",
        ),
        3,
    ),
)


def ordinary(framework: str, package: str = "torch", **unsure: Any) -> Job:
    cases = (
        never_stalls("trains", f"Ordinary training in {framework}"),
        Case("sleep", f"A sleep in a step of {framework}", line="stuck", release=(), **unsure),
    )
    variables = {"FRAMEWORK": framework.lower(), "HF_HUB_OFFLINE": 1}
    return Job("ordinary", framework.lower(), "ordinary.py", cases, variables, launchers=(2,), package=package)


ORDINARY = (
    ordinary("DDP"),
    ordinary("FSDP2"),
    ordinary("Trainer", "transformers"),
    ordinary("Lightning", "lightning"),
    # On a GPU, its waits show no frame.
    ordinary("JAX", "jax_plugins" if IS_GPU_REAL else "jax", may_guess=True, killed=When.EITHER),
)

JOBS = (*GLOO, *NCCL, *MPI, PIPELINE, *FRAMEWORKS, *PLAIN, *ORDINARY)


def can_stage(case: Case) -> bool:
    return not (IS_GPU_REAL and case.not_on_a_gpu)
