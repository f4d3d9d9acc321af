"""`tracker debug` on real processes. test_debugger_system.py has the hosts, the frameworks and the Pythons."""

import re
import signal
import sys
from contextlib import closing

import pytest

from support import debugged
from support.debugged import WAIT, Terminal, piped
from support.lab import HOST, PATIENCE, eventually
from tracker.agent.debugging import DebuggersDialer
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.debug_pb2 import Offered, Shown, Typed
from worker._client.dial import dial_within
from worker._client.joining import open_session
from worker._client.session import Session
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common import tcp

BREAKS = WAIT + "step = 10 + rank\nbreakpoint()\nprint('went on', step)\nuntil('go')"


def test_every_way_in(lab):
    debugged.check_every_way_in(lab)


def test_64_ranks_at_one_breakpoint_are_told_once_and_go_on_together(lab):
    code = WAIT + "print('ready'); until('stop')\nbreakpoint()\nprint('went on')"
    job = lab.run_plain(64, code, "--debug", "--hang-warn", 1, "--hang-timeout", 600)
    eventually(lambda: job.out.count("ready") == 64)
    before = job.err
    lab.touch("stop")
    command = job.expect(r"^Held: ranks .* at train.py:6 in <module> have .*\n  tracker (debug \w+) --rank \d+$")[1]
    with Terminal(lab, command.split()[1], "--rank", 5) as terminal:
        terminal.type("p rank\n", "^5$")
        assert "`tracker debug`: ranks 0-4, 6-63\nIn a debugger: rank 5\n" in lab.ask("status").ends().out
        status = lab.status()
        assert (len(status["held"]), status["debugged"]) == (63, [5])
        second = piped(lab, "p rank\n", "--rank", 5, status=1)
        assert "rank 5 has a session already, from 127.0.0.1" in second.err and not second.out
        terminal.type("continue\n", "rank 5 goes on. Still held: ranks 0-4, 6-63, which .* --continue` lets go on")
    assert "ranks 0-4, 6-63 go on" in lab.tracker(*command.split(), "--continue").ends().err
    assert job.ends().out.count("went on") == 64
    assert job.err.count("Held:") == 1 and job.err.count("Stalled:") == before.count("Stalled:")


def test_the_prompt_edits_completes_and_hides_and_the_record_has_no_command(lab):
    secret = "hf_Zk3Qw9Lm2Xv7Bn4Rt8Yp"
    job = lab.run_plain(2, BREAKS, "--debug", env={"HF_TOKEN": secret})
    job.expect("^Held: ranks 0-1")
    with Terminal(lab) as terminal:
        terminal.type("p ste\t + 32\n", "^42$")
        terminal.type("\x1b[A\x7f3\n", "^43$")  # The last line again, with another last digit.
        terminal.type("p never")
        terminal.expect("p never")
        terminal.press("\x03")
        terminal.expect("KeyboardInterrupt")
        terminal.type("p os.environ['HF_TOKEN'], '\\x1b'\n", r"^\('\[hidden\]'")
        terminal.type("print('\\x1b[2J' + 'x' * 3)\n", "2Jxxx$")
        terminal.type("run\n", "cannot be run again alone")
        terminal.type("!exit()\n", "SystemExit")
        terminal.type("while True: print('spins'.upper()); time.sleep(0.01)\n\n", "^SPINS$")
        terminal.press("\x03")
        terminal.expect("KeyboardInterrupt")
        terminal.type("step\n")
        terminal.type("continue all\n", "rank 1 goes on")
        assert terminal.process.ends() and terminal.echoes and "\x1b[2J" not in terminal.screen
    job.expect("went on 10"), job.expect("went on 11")
    lab.touch()
    assert f"tracker: a debugger from 127.0.0.1 has opened on rank 0 on {HOST}\n" in job.ends().err
    told = [event["text"] for event in lab.json("report")["events"] if event["event"] == "debug"]
    assert re.fullmatch(
        "A debugger from .* has opened on rank 0 .*The debugger from .* has left rank 0 .*", "".join(told)
    )
    kept = b"".join(path.read_bytes() for path in (lab.folder / "home").rglob("*") if path.is_file())
    assert b"has opened on rank 0" in kept and b"p step" not in kept and b"SPINS" not in kept


def test_a_crash_waits_for_as_long_as_any_session_lasts_and_then_for_its_time(lab):
    code = WAIT + (
        "import subprocess; subprocess.run([sys.executable, '-c', 'fails'])  # A tool's failure is not held.\n"
        "sys.excepthook = lambda *error: None\n"
        "print('ready'); until(f'crash{rank}'); 1 / 0"
    )
    job = lab.run_plain(2, code, "--debug", "--debug-wait", 2, "--hang-timeout", 0)
    eventually(lambda: job.out.count("ready") == 2)
    with Terminal(lab, "--rank", 0) as terminal:
        terminal.type("open('crash1', 'w').close(); time.sleep(5); print('slept'.upper())\n", "^SLEPT$")
        job.expect(
            "^Held: rank 1 at train.py:7 in <module> has raised ZeroDivisionError: division by zero\n.*\n.* 2 s "
        )
        assert job.running and "First failure" not in job.err
        terminal.type("\x04", "rank 0 goes on")
    assert f"First failure: rank 1 on {HOST}: ZeroDivisionError" in job.ends(1).err


def test_a_session_that_the_jobs_end_cuts_is_recorded_before_that_end(lab):
    job = lab.run_plain(2, WAIT + "until('go') if rank else breakpoint()\nsys.exit(3 * rank)", "--debug")
    job.expect("^Held: rank 0")
    with Terminal(lab) as terminal:
        terminal.type("open('go', 'w').close()\n", "the session is cut")
        terminal.process.ends(1)
    job.ends(3)
    assert [event["event"] for event in lab.json("report")["events"]][-3:] == ["failure", "debug", "ended"]


def test_a_rank_that_runs_no_python_or_cannot_answer_is_refused(lab):
    spins = "import ctypes; print('ready', flush=True); ctypes.PyDLL(None).sleep(600)"  # It keeps the GIL.
    script = f'[ $RANK = 0 ] && exec sleep 600; exec {sys.executable} -c "{spins}"'
    lab.tracker("run", "-n", 2, "--debug", "sh", "-c", script).expect("ready")
    assert "runs no Python with a probe" in piped(lab, "", "--rank", 0, status=1).err
    assert "native code that holds the GIL" in piped(lab, "", "--rank", 1, status=1).err


def test_a_script_that_uses_the_library_is_held_before_it_reports(lab):
    job = lab.run(
        2, "with bootstrap() as group:\n    shard = 7\n    group.barrier() if group.rank else 1 / 0", "--debug"
    )
    job.expect("^Held: rank 0 .* ZeroDivisionError")
    assert "\n7\n" in piped(lab, "p shard\n").out
    assert "First failure: rank 0" in job.ends(1).err and job.err.count("Held:") == 1


def test_a_forked_helper_stops_at_its_breakpoint_and_a_worker_without_a_launcher_shows_variables(lab):
    tracker = lab.serve(2)
    code = """
        import multiprocessing
        def load(index):
            breakpoint()
            return index
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print("loaded", pool.apply(load, [7]))
        """
    flags = "--address-file", lab.address_file, "--debug"
    lab.tracker("run", *flags, lab.plain(code), env={"TRACKER_TASK_ID": 0})
    lab.worker("with bootstrap():\n    step = 60; until('go')", 1)
    tracker.expect("^Held: rank 0 at train.py:4 in load")
    assert "    step = 60\n" in lab.ask("stacks", "--locals", "--rank", 1).ends().out
    piped(lab, "index += 1\ncontinue\n")
    tracker.expect("loaded 8")


def test_the_clock_of_a_hang_stands(lab):
    code = WAIT + "import worker\nwith worker.bootstrap() as group:\n    group.barrier() if rank else time.sleep(600)"
    job = lab.run_plain(2, code, "--debug", "--hang-warn", 1, "--hang-timeout", 8, "--grace", 0)
    job.expect("^Stalled: rank 0")
    with Terminal(lab) as terminal:
        terminal.expect("pdb on rank 0")
        terminal.type("time.sleep(9); print('slept'.upper())\n", "^SLEPT$")
        assert job.running and "moving again" not in job.err
        terminal.type("while True: open('loops', 'w').close()\n\n")
        eventually((lab.folder / "loops").exists)  # Ctrl-C also discards what the terminal has not passed on yet.
        terminal.press("\x03")
        terminal.expect("KeyboardInterrupt")
        terminal.type("quit\n", "goes on")
    job.expect("^First failure: rank 0 .* hung")


@pytest.mark.parametrize("loss", ["operator", "tracker", "restart", "ctrl-c"])
def test_no_rank_is_held_for_ever(lab, loss):
    tracker = lab.serve(2, "--max-restarts", 1, "--resume-timeout", 1)
    code = "import signal; signal.signal(signal.SIGTERM, lambda *_: open('go', 'w'))\n" + BREAKS.replace(
        "print('went on', step)", "open(f'went{rank}', 'w')"
    )
    flags = "--address-file", lab.address_file, "--debug", "--debug-wait", 0, "--on-lost-tracker", "continue"
    launcher = lab.tracker("run", "-n", 2, *flags, lab.plain(code))
    tracker.expect("^Held: ranks 0-1")
    with Terminal(lab) as terminal:
        if loss == "operator":
            terminal.type("break 4\n", "Breakpoint|Blank")
            terminal.type("print('sleeps'.upper()); time.sleep(600)\n", "^SLEEPS$")
            terminal.process.kill()
            lab.await_file("went0")
            assert not (lab.folder / "went1").exists()
            return
        terminal.expect(r"\(Pdb\) ")
        if loss == "tracker":
            tracker.kill()
        elif loss == "restart":
            lab.ask("restart").ends()
        else:
            launcher.signal(signal.SIGINT)
        terminal.expect("Lost the tracker|the session is cut|goes on")
        terminal.process.wait()
        assert terminal.echoes
    if loss == "ctrl-c":
        assert launcher.wait() and "did not end within" not in tracker.err
    else:
        lab.await_file("went0"), lab.await_file("went1")
    if loss == "restart":
        eventually(lambda: tracker.err.count("Held: ranks 0-1") == 2, "the next generation's breakpoint")


# ---- Refusals. Those across a network are in test_debugger_system.py ----


def call(lab, method, first, token):
    """As a caller with that token, and no other, would. Returns the first reply."""
    published = lab.published
    with closing(dial_within(PATIENCE, Target(str(published.addresses[0]), token=published.token))) as connection:
        connection._metadata = tuple(
            (k, f"Bearer {token}" if k == "authorization" else v) for k, v in connection._metadata
        )
        return Shown.FromString(next(connection.stream(method, first).replies))


def test_each_launcher_decides_for_its_own_ranks_and_lesser_tokens_are_refused(lab):
    tracker = lab.serve(2)
    code = WAIT + (
        "open(f'token{rank}', 'w').write(os.environ['TRACKER_SEAT_TOKEN'])\n"
        "print('hook', sys.breakpointhook is sys.__breakpointhook__, 'TRACKER_DEBUGGER' in os.environ); until('go')"
    )
    for task, flags in enumerate([["--debug"], []]):
        env = {"TRACKER_TASK_ID": task, "TRACKER_DEBUGGER": lab.folder / "inherited"}
        lab.tracker("run", "--address-file", lab.address_file, *flags, lab.plain(code), env=env)
    tracker.expect(r"rank 0 .* hook False True"), tracker.expect(r"rank 1 .* hook True False")
    mark = "open('evaluated', 'w')\n"
    assert "no launcher with --debug runs it" in piped(lab, mark, "--rank", 1, status=1).err
    assert "there is no rank 2 in a group of 2" in piped(lab, mark, "--rank", 2, status=1).err
    assert "choose one with --rank" in piped(lab, mark, status=1).err
    assert "no rank waits for a debugger" in lab.tracker("debug", "--continue").ends(1).err
    tokens = {
        "only takes one rank's seat": (lab.folder / "token0").read_text(),
        "only opens the page": lab.ask("token").ends().out.strip(),
        "the token is wrong": "0" * 48,
    }
    for words, token in tokens.items():
        for method, first in (("Debug", Typed(attach=Typed.Attach(rank=0))), ("OfferDebugging", Offered())):
            with pytest.raises(CallError, match=words):
                call(lab, method, first, token)
    with pytest.raises(CallError, match="no launcher of the running group"):
        call(lab, "OfferDebugging", Offered(incarnation="made up"), lab.published.token)
    with pytest.raises(CallError, match="must open with attach"):
        call(lab, "Debug", Typed(line=mark), lab.published.token)
    assert not (lab.folder / "evaluated").exists() and "a debugger from" not in tracker.err
    piped(lab, mark, "--rank", 0)
    assert (lab.folder / "evaluated").exists()


def test_a_launcher_trusts_no_plain_port_of_another_users(lab, monkeypatch):
    lab.serve(1)
    dialer = DebuggersDialer(Target(address_file=str(lab.address_file)))
    monkeypatch.setattr(tcp, "owner_of_port", lambda ip, port: 54321)
    with pytest.raises(ValueError, match=r"belongs to another user \(54321\)"):
        dialer.reach(open_session(pb.Join(), dialer.target, timeout=PATIENCE, connect_timeout=PATIENCE, kind=Session))
    assert dialer.trusted is None


def test_under_no_auth_on_loopback_a_session_still_needs_a_token(lab):
    job = lab.run_plain(1, BREAKS, "--debug", "--no-auth", "--plaintext")
    job.expect("^Held: rank 0")
    stranger = {"TRACKER_TOKEN": "no-auth", "HOME": lab.folder}
    refused = piped(lab, "p step\n", "--address", f"127.0.0.1:{lab.port}", status=1, env=stranger)
    assert "a debugger needs a token even under --no-auth" in refused.err
    out = piped(lab, "print('x' * 3_000_000)\r\np step\r\n").out
    assert out.endswith("xxx\n… [the rest is left out, after 1,048,576 characters]\n(Pdb) p step\n10\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--debug", "--no-probe"], "leave out --no-probe"),
        (["--debug-wait", "5"], "add --debug"),
        (["--debug", "--debug-wait", "nan"], "not nan"),
    ],
)
def test_flags_that_cannot_work_are_refused(lab, flags, words):
    assert words in lab.tracker("run", *flags, "true").ends(2).err


def test_pythonbreakpoint_keeps_its_meaning(lab):
    lab.touch()
    assert "went on" in lab.run_plain(1, BREAKS, "--debug", env={"PYTHONBREAKPOINT": "0"}).ends().out


def test_without_the_flag_a_breakpoint_names_it(lab):
    assert re.search("First failure: .*BdbQuit.*`tracker run --debug`", lab.run_plain(1, BREAKS).ends(1).err)
