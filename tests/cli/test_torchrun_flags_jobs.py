"""torchrun's flags and variables, and what a child gets, on one machine."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from support.lab import HELLO, HOST, ROOT, TRACKER, eventually, free_port

SHOWS = "import os, sys; print(*(os.environ[name] for name in sys.argv[1].split(',')), *sys.argv[2:])"
PLACE = "RANK,WORLD_SIZE,LOCAL_RANK,GROUP_RANK"


def shown(process):
    return sorted(text for _, text in process.ends().messages)


def line(lab, words, *arguments, **options):
    lab.plain(SHOWS)
    return lab.tracker("run", *words.split(), *arguments, **options)


@pytest.mark.parametrize(
    "words",
    [
        "--standalone --nproc_per_node=2 train.py",
        "--nnode 1 --nproc 2 --monitor-interval 5 --start-method=fork -t 3 -r 3 -m train",
        "--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 --role rank --tee 3 --run-path train.py",
        "-n gpu --nnodes=1:1 --node_rank=0 --master_addr=localhost --rdzv-conf read_timeout=9 train.py",
    ],
)
def test_lines_for_one_machine(lab, words):
    job = line(lab, words, PLACE, "--rank=${local_rank}", "-m", env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert shown(job) == ["0 2 0 0 --rank=0 -m", "1 2 1 0 --rank=1 -m"]


def test_the_static_form_fixes_the_master_and_lets_machines_differ(lab):
    port = free_port()
    flags = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={port} --port={free_port()}"
    names = f"{PLACE},MASTER_ADDR,MASTER_PORT"
    second = line(lab, f"{flags} --node-rank=1 -n 2 train.py", names, env={"HOME": lab.folder})
    first = line(lab, f"{flags} --node-rank=0 train.py", names)
    assert shown(first) == [f"{place} 127.0.0.1 {port}" for place in ("0 3 0 0", "1 3 0 1", "2 3 1 1")]
    second.ends()


def test_in_the_c10d_form_whoever_has_the_port_hosts_and_the_group_grows(lab):
    port = free_port()
    words = (
        f"--nnodes=1:2 --rdzv-backend=c10d --rdzv-endpoint=localhost:{port} --rdzv-id=7 --rdzv-conf=last_call_timeout=1"
    )
    code = "print(os.environ['WORLD_SIZE'], os.environ['TORCHELASTIC_RUN_ID']); until('go')"
    first = lab.run(1, code, *words.split())
    first.expect("1 7$")
    stranger = lab.tracker("stop", "--address", f"localhost:{port}", env={"HOME": lab.folder})
    assert "unauthenticated" in stranger.ends(1).err
    second = lab.run(1, code, *words.split())
    eventually(lambda: len(first.messages) == 3)
    lab.touch()
    assert (shown(first), second.wait()) == (["1 7", "2 7", "2 7"], 0)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--rdzv-backend=etcd", "--rdzv-backend etcd is not supported; use c10d"),
        ("--duplicate_stdout_filters=a", "--duplicate-stdout-filters is not supported"),
        ("--logs-specs=mine", "--logs-specs is not supported"),
        ("--event-log-handler=console", "--event-log-handler is not supported"),
        ("--rdzv-conf=store_type=file", "store_type=file is not supported"),
        ("--signals-to-handle=SIGALRM", "cannot pass on SIGALRM"),
        ("--nnodes=3:2", "--nnodes takes a number, or MIN:MAX"),
        ("--nnodes=2", "add --rdzv-endpoint"),
        ("--tee=4", "--tee takes 0 to 3"),
        ("-n gpu", "-n gpu finds no GPU"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(lab, words, named):
    assert named in line(lab, words, "train.py", env={"CUDA_VISIBLE_DEVICES": ""}).ends(2).err


def test_a_launcher_inside_a_job_obeys_none_of_that_jobs_variables(lab):
    lab.plain(SHOWS)
    inner = f"{TRACKER} run -n 3 train.py WORLD_SIZE 2>&1 | grep -c '] 3$'"
    job = lab.tracker("run", "sh", "-c", inner, env={"PET_NPROC_PER_NODE": 2, "PET_MAX_RESTARTS": 1})
    assert shown(job) == ["3", "3"]


def test_launchers_of_one_step_bring_what_they_have_and_share_local_ranks_only_with_the_same_gpus(lab):
    step = {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": 3,
        "SLURM_STEP_NODELIST": "127.0.0.1",
    }
    launchers = [
        line(
            lab,
            f"-n {count} --port {port} train.py",
            "RANK,WORLD_SIZE,LOCAL_RANK",
            env={**step, "SLURM_PROCID": task, "CUDA_VISIBLE_DEVICES": gpus},
        )
        for port in [free_port()]
        for task, (count, gpus) in enumerate([(2, "0,1"), (3, "2,3,4,5,6,7"), (3, "2,3,4,5,6,7")])
    ]
    assert shown(launchers[0]) == [f"{rank} 8 {local}" for rank, local in enumerate([0, 1, 0, 1, 2, 3, 4, 5])]


def test_a_mismatch_says_where_each_size_came_from(lab):
    lab.serve(2)
    refused = lab.worker(HELLO, env={"PMI_RANK": 0, "PMI_SIZE": 4}).ends(1).err
    assert "a world of 4 (from PMI_SIZE), but the tracker's is 2 (from its -n)" in refused


@pytest.mark.parametrize("hostname", ["set-{}-0-0", "node-{}"], ids=["pod's name", "hostNetwork"])
def test_pods_of_two_groups_of_a_jobset_get_distinct_ids(lab, hostname):
    lab.serve(2)
    code = "with bootstrap() as group: print(len({peer.task_id for peer in group.peers}))"
    pods = [lab.worker(code, env={"JOB_COMPLETION_INDEX": 0, "HOSTNAME": hostname.format(name)}) for name in "ab"]
    assert [pod.ends().out for pod in pods] == ["2\n", "2\n"]


def test_mpis_local_rank_agrees_with_ours_and_one_core_for_all_is_said(lab):
    mpi = {"OMPI_COMM_WORLD_LOCAL_RANK": 0}
    job = line(
        lab,
        "-n 2 train.py",
        "LOCAL_RANK,OMPI_COMM_WORLD_LOCAL_RANK",
        env=mpi,
        prefix=("taskset", "-c", min(os.sched_getaffinity(0))),
    )
    assert shown(job) == ["0 0", "1 1"]
    assert ("2 ranks share 1 CPU" in job.err) == (os.cpu_count() > 1)


def test_a_virtual_local_rank_sees_only_its_own_gpu(lab):
    job = line(
        lab,
        "-n 2 --virtual-local-rank train.py",
        "LOCAL_RANK,CUDA_VISIBLE_DEVICES",
        env={"CUDA_VISIBLE_DEVICES": "6,7"},
    )
    assert shown(job) == ["0 6", "0 7"]


def test_exclusive_binding_shares_the_cpus_out(lab):
    """The launcher is shown an empty /sys, so that each CPU is a core of its own, whatever this machine is."""
    if len(allowed := os.sched_getaffinity(0)) < 2:
        pytest.skip("one CPU cannot be shared out")
    launcher = """
        import functools, pathlib
        from tracker import cli
        from tracker.agent.machine import numa
        numa.Topology.__init__ = functools.partialmethod(numa.Topology.__init__, root=pathlib.Path("nowhere"))
        cli.main()
        """
    script = lab.plain("import os; print(sorted(os.sched_getaffinity(0)))")
    words = "run", "-n", 2, "--numa-binding", "exclusive", script
    job = lab.start(sys.executable, lab.plain(launcher, "launcher.py"), *words, env={"CUDA_VISIBLE_DEVICES": ""})
    first, second = (set(json.loads(text)) for text in shown(job))
    assert first.isdisjoint(second) and first | second == allowed


def test_the_error_file_gives_the_cause_where_no_probe_does(lab):
    code = """
        import json
        error = {"message": "KeyError: 'x'", "extraInfo": {"py_callstack": "  File recorded", "timestamp": "1"}}
        json.dump({"message": error}, open(os.environ["TORCHELASTIC_ERROR_FILE"], "w"))
        sys.exit(1)
        """
    assert ": KeyError: 'x'\n    File recorded" in lab.run(1, code, "--no-probe").ends(1).err


def test_sigquit_is_passed_on(lab):
    job = lab.run(1, "signal.signal(signal.SIGQUIT, lambda *_: sys.exit(print('saved'))); print('up'); time.sleep(600)")
    job.expect("up$")
    job.signal(signal.SIGQUIT)
    assert (0, "saved") in job.ends(131).messages


def test_log_dir_has_every_line_that_filters_keep_off_the_console_but_no_secret(lab):
    code = """
        print("out hunter2"); time.sleep(0.1); print("err", file=sys.stderr)
        with bootstrap() as group: group.barrier(); sys.exit(group.generation == 0)
        """
    flags = "--log-dir", "logs", "--max-restarts", 1, "--log-pipeline", "redact('hunter2') | drop('err')"
    job = lab.run(2, code, *flags, "--local-ranks-filter", 1).ends()
    assert job.messages == [(1, "out [redacted]")] * 2
    for name in (
        "generation-0/rank-0.log",
        "generation-0/rank-1.log",
        "generation-1/rank-0.log",
        "generation-1/rank-1.log",
    ):
        assert (lab.folder / "logs" / name).read_text().startswith("out [redacted]\nerr\n")


def test_a_prompt_is_shown_but_a_slow_line_stays_whole(lab):
    code = "print('loading: ', end=''); time.sleep(1); print('done'); print(input('Your name '))"
    job = lab.run(1, code, stdin=subprocess.PIPE)
    job.expect("Your name $")
    job.popen.communicate(b"me\n")
    assert [text for _, text in job.ends().messages] == ["loading: done", "Your name ", "me"]


def test_one_rank_gets_the_terminal_and_its_lines_are_shown_once_and_saved(lab):
    code = """
        if os.environ["RANK"] == "1":
            facts = sys.stdin.isatty(), sys.stdout.isatty(), *os.get_terminal_size()
            sys.stdout.write("\\033[2Kbar %s %s %d %d\\n" % facts)  # At once, so that rank 0's line cannot split it.
            answer = 42
            breakpoint()
        else: print("plain", sys.stdout.isatty(), repr(sys.stdin.read()))
        """
    master, slave = pty.openpty()
    subprocess.run(["stty", "cols", "99", "rows", "33"], stdin=slave, check=True)
    job = lab.run(2, code, "--tty", 1, "--log-file", "saved", stdin=slave, stdout=slave)
    os.close(slave)
    seen = b""
    for awaited, typed in ((b"(Pdb) ", b"p answer + 1\n"), (b"43\r\n", b"continue\n"), (b"plain False ''", b"")):
        while awaited not in seen:
            seen += os.read(master, 4096)
        os.write(master, typed)
    job.ends()
    assert (seen.count(b"bar"), b"\033[2Kbar True True 99 33\r\n" in seen) == (1, True)
    assert "bar True True" in (lab.folder / "saved").read_text()


def test_the_docs_name_every_flag_that_is_taken_from_torchrun():
    from tracker.cli.torchrun_flags import ONLY_TORCHRUNS

    page = (ROOT / "docs/launching.md").read_text().partition("## Coming from torchrun")[2]
    assert [name for name in ONLY_TORCHRUNS if f"`--{name.replace('_', '-')}" not in page] == []


def test_a_joiner_says_why_it_dials_a_port_that_nobody_gave(lab):
    port = free_port()
    flags = f"--nnodes=2 --node-rank=1 --master-addr=127.0.1.1 --port={port} --timeout=0.3"
    assert f"127.0.1.1:{port}: Connection refused. 127.0.1.1 is loopback" in line(lab, flags, "train.py").ends(1).err


def test_the_prefix_template_starts_each_line_and_leaves_the_log_file_alone(lab):
    flags = f"--nnodes=2 --port={free_port()} --role=trainer --log-file=saved --local-ranks-filter=1 -n 2"
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}${local_rank} $other ${hostname}:${rank}: "}
    first, second = (line(lab, f"{flags} --node-rank={n} train.py RANK", env=template) for n in range(2))
    assert sorted(first.ends().out.splitlines()) == [f"trainer1 $other {HOST}:{rank}: {rank}" for rank in (1, 3)]
    saved = [json.loads(text)["message"] for text in (lab.folder / "saved").read_text().splitlines()]
    assert (sorted(saved), second.wait()) == (["0", "1", "2", "3"], 0)
    assert line(lab, "--log_line_prefix_template=<$rank> train.py RANK", env=template).ends().out == "<0>0\n"


def test_bash_completes_flags_with_the_script_that_is_printed(lab):
    typed = f"COMP_WORDS=(tracker run --max-r); COMP_CWORD=2; _tracker_completion {TRACKER}; echo $COMPREPLY"
    job = lab.start("bash", "-c", f'eval "$({TRACKER} run --print-completion bash)"; {typed}')
    assert job.ends().out == "--max-restarts\n"


def test_a_lone_launcher_prints_no_address(lab):
    assert [line.split()[1] for line in lab.tracker("run", "true").ends().err.splitlines()] == ["a", "the"]
