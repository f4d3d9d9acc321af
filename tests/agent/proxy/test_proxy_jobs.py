"""A launcher speaks for its children. All that a child can tell is the same as if it had dialled the tracker itself."""

import json
import os
import random
import signal
import socket
import stat
import sys
import time

import pytest

from support.lab import HOST, PATIENCE, eventually
from support.proxy import Proxy
from worker._client.local import frame
from worker._common import install

STATE = ("--state", "journal", "--log-file", "log")
QUICK = {"TRACKER_HEARTBEAT_TIMEOUT": 2, "TRACKER_RESUME_TIMEOUT": 1}


@pytest.fixture(params=[True, False], ids=["spoken for", "dialling"])
def is_spoken_for(request):
    return request.param


@pytest.fixture
def machines(lab, is_spoken_for):
    """Starts two launchers of two children each."""

    def start(code, env=None):
        blindfold = [] if is_spoken_for else ["env", "TRACKER_LOCAL=/a/socket/that/a/container/hides"]
        command = "run", "-n", 2, "--", *blindfold, sys.executable, lab.script(code)
        env = {"TRACKER_ADDRESS_FILE": lab.address_file, **(env or {})}
        return [lab.tracker(*command, env={**env, "TRACKER_TASK_ID": task}) for task in range(2)]

    return start


def test_every_call_works_and_only_a_child_that_dials_loads_grpc(lab, machines, is_spoken_for):
    tracker = lab.serve(4)
    machines(
        """
        for visit in range(2):
            with bootstrap() as group:
                assert [peer.rank for peer in group.peers] == group.allgather(group.rank) == [0, 1, 2, 3]
                assert group.broadcast(bytes(8 << 20) if group.rank == 3 else None, root=3) == bytes(8 << 20)
                group.store.set(f"{visit} {group.rank}", str(group.rank).encode())
                assert group.store.get(f"{visit} {3 - group.rank}") == str(3 - group.rank).encode()
                group.store.add("visits", 1)
                group.barrier()
                log_tracker(f"{group.store.add('visits', 0)} {'grpc' in sys.modules}")
                group.barrier()
        """
    )
    said = [(rank, f"{visits} {not is_spoken_for}") for rank in range(4) for visits in (4, 8)]
    assert sorted(tracker.ends().messages) == said


def test_a_timeout_names_the_stuck_rank_and_not_its_machine(lab, machines):
    tracker = lab.serve(4)
    machines(
        """
        with bootstrap() as group:
            group.barrier()
            if group.rank == 3: group.store.wait(["0", "1", "2"])
            else:
                try: group.barrier(timeout=2)
                except TimeoutError as error: log_tracker(error)
                group.store.set(str(group.rank), b"")
                group.store.wait(["0", "1", "2"])
            group.barrier()
        """
    )
    assert sorted(rank for rank, _ in tracker.ends().messages) == [0, 1, 2]
    assert all(f"with 3 of 4 there. Absent: rank 3, on {HOST}" in text for _, text in tracker.messages)


@pytest.mark.parametrize("ring_after", [0.05, 0.5], ids=["on the shortcut", "after it"])
def test_after_an_interrupted_collective_only_its_retry_works(lab, machines, ring_after):
    tracker = lab.serve(4)
    machines(
        f"""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with bootstrap() as group:
            group.barrier()
            if group.rank == 0:
                try: signal.setitimer(signal.ITIMER_REAL, {ring_after}); group.allgather("a")
                except KeyboardInterrupt: open("go", "w"); until("over")
                try: group.allgather("b")
                except worker.TrackerError as error: log_tracker(str(error).partition(":")[0])
            until("go")
            log_tracker("".join(group.allgather("a")))
            open("over", "w")
            log_tracker("".join(group.allgather("b")))
        """
    )
    expected = [(0, "Collectives do not match"), *((rank, 4 * letter) for rank in range(4) for letter in "ab")]
    assert sorted(tracker.ends().messages) == expected


def test_collectives_stay_in_step_through_interrupts_and_waits_of_any_length(lab, machines):
    tracker = lab.serve(4)
    machines(
        """
        import random
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with bootstrap() as group:
            draw, gathered = random.Random(group.rank), []
            for step in range(100):
                if step == 20 * group.rank: time.sleep(0.245 + 0.002 * group.rank)
                while len(gathered) == step:
                    try:
                        signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.00001, 0.003))
                        gathered.extend(map(group.allgather, [[step, group.rank]]))
                        signal.setitimer(signal.ITIMER_REAL, 0)
                    except KeyboardInterrupt: pass
            log_tracker(gathered == [[[step, rank] for rank in range(4)] for step in range(100)])
        """
    )
    assert sorted(tracker.ends().messages) == [(rank, "True") for rank in range(4)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise OSError('bad shard')", "OSError: bad shard"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "silence"),
    ],
)
def test_the_peers_hear_who_failed(lab, machines, fault, cause):
    tracker = lab.serve(4, env=QUICK)
    machines(
        f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with bootstrap() as group:
            group.barrier()
            if group.rank == 3:
                log_tracker("loading shard 7")
                flush_logs()
                {fault}
            try: group.barrier()
            except worker.PeerFailed as it: open(f"heard{{group.rank}}", "w").write(f"{{it.rank}} {{it.cause}}")
        """,
        env=QUICK,
    )
    tracker.expect(f"First failure: rank 3 on {HOST}.*: {cause}(.*\n)+    loading shard 7")
    for heard in (lab.folder / f"heard{rank}" for rank in range(3)):
        assert eventually(lambda heard=heard: heard.exists() and heard.read_text()).startswith(f"3 {cause}")


def test_lines_and_collectives_go_once_through_a_proxy_that_keeps_cutting(lab, machines):
    tracker = lab.serve(4, "--resume-timeout", 30)
    with Proxy(lab.port, cut_after_bytes=200_000) as proxy:
        machines(
            """
            with bootstrap() as group:
                for step in range(50):
                    for n in range(1000): log_tracker(1000 * step + n)
                    group.store.add("steps", 1)
                    assert group.allgather([step, group.rank]) == [[step, rank] for rank in range(4)]
                assert group.store.add("steps", 0) == 200
            """,
            env={"TRACKER_ADDRESS": proxy.address, "TRACKER_TOKEN": lab.published.token, "TRACKER_ADDRESS_FILE": None},
        )
        said = tracker.ends().messages
    for rank in range(4):
        assert [int(text) for speaker, text in said if speaker == rank] == list(range(50_000))
    assert proxy.cuts >= 8


def test_a_tracker_that_is_killed_again_and_again_loses_and_repeats_nothing(lab, machines):
    tracker, pause = lab.serve(4, *STATE), random.Random(0)
    launchers = machines(
        """
        with bootstrap() as group:
            step, is_last = 0, False
            while not is_last:
                log_tracker(step := step + 1)
                group.store.add("steps", 1)
                is_last = any(group.allgather(os.path.exists("go")))
            assert group.store.add("steps", 0) == 4 * step
        """
    )
    for _ in range(3):
        tracker.expect(r"\[rank 3 ")
        time.sleep(pause.uniform(0, 0.3))
        tracker.kill()
        tracker = lab.serve(4, *STATE)
    lab.touch()
    for process in (*launchers, tracker):
        process.ends()
    lines = map(json.loads, (lab.folder / "log").read_text().splitlines())
    said = [(line["rank"], line["message"]) for line in lines if "stream" not in line]  # A child prints that it waits.
    for rank in range(4):
        assert [int(text) for speaker, text in said if speaker == rank] == list(range(1, len(said) // 4 + 1))


def test_a_line_is_not_acknowledged_before_the_tracker_has_it(lab, machines):
    tracker = lab.serve(4)
    machines(
        """
        with bootstrap() as group:
            group.barrier()
            if group.rank == 0:
                open("joined", "w")
                until("frozen")
                log_tracker("precious")
                open("early", "w").write(str(flush_logs(timeout=1)))
                log_tracker(flush_logs())
        """
    )
    lab.await_file("joined")
    tracker.signal(signal.SIGSTOP)
    lab.touch("frozen")
    early = lab.folder / "early"
    assert eventually(lambda: early.exists() and early.read_text()) == "False"
    tracker.signal(signal.SIGCONT)
    assert tracker.ends().messages == [(0, "precious"), (0, "True")]


def test_only_a_launchers_own_children_get_in_at_its_socket(lab):
    code = "print(os.environ['TRACKER_LOCAL'], os.environ['TRACKER_SEAT'][::-1], 'end'); until('go'); bootstrap()"
    jobs = [lab.run(1, code) for _ in range(2)]
    (path, own), (_, foreign) = (job.expect(r"\] (\S+) (\S+) end").groups() for job in jobs)
    own, foreign = own[::-1], foreign[::-1]  # Lines hide a ticket.

    def answer_to(hello):
        with socket.socket(socket.AF_UNIX) as caller:
            caller.settimeout(PATIENCE)
            caller.connect(path)
            caller.sendall(hello)
            return caller.recv(100)

    assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700
    for ticket in (foreign, own[:-1], "", "é"):
        assert answer_to(frame(f"Session {ticket}".encode())) == b""
    assert answer_to(b"GET / HTTP/1.1\r\n\r\n") == b""
    assert answer_to(frame(f"Session {own} ".encode() + install.own().encode())) == frame(b"")
    lab.touch()
    for job in jobs:
        assert "Traceback" not in job.ends().err
