"""Sessions of `tracker debug`: from a pipe, on a real terminal, and one job that every Python must get through."""

import fcntl
import os
import re
import select
import subprocess
import sys
import termios
import time

from support.lab import TRACKER, eventually

WAIT = "import os, sys, time\nrank = int(os.environ['RANK'])\n"
WAIT += "def until(name):\n    while not os.path.exists(name): time.sleep(0.02)\n"
BREAKS_ON_RANK_1 = WAIT + "if rank == 1:\n    breakpoint()\n    pass"


def piped(lab, commands, *flags, status=0, **options):
    """A whole session."""
    process = lab.tracker("debug", *flags, stdin=subprocess.PIPE, **options)
    process.popen.stdin.write(commands.encode())
    process.popen.stdin.close()
    return process.ends(status)


class Terminal:
    """`tracker debug` with a controlling terminal, so that Ctrl-C is a keystroke."""

    def __init__(self, lab, *flags, **options):
        self._ours, theirs = os.openpty()
        self.screen, self._seen = "", 0
        self.process = lab.start(
            *(TRACKER, "debug", *flags),
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            env={"TERM": "vt100", **options.pop("env", {})},
            **options,
        )
        self._theirs = theirs

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        print(self.screen)
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._theirs)[3] & termios.ECHO)

    def expect(self, pattern, seconds=None):
        """Past what has been expected before."""

        def look():
            while select.select([self._ours], [], [], 0)[0]:
                self.screen += os.read(self._ours, 1 << 16).decode(errors="replace").replace("\r", "")
            return re.compile(pattern, re.M).search(self.screen, self._seen)

        self._seen = (found := eventually(look, f"{pattern!r} in {self.screen[self._seen :]!r}", seconds)).end()
        return found

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def interrupt_step(self, expected):
        """Nothing shows that a step has begun, and a Ctrl-C before then is ignored. So it may press once more."""
        time.sleep(1)
        self.press("\x03")
        try:
            self.expect(expected, 20)
        except AssertionError:
            self.press("\x03")
            self.expect(expected)

    def type(self, keys, expected=""):
        """At the next prompt."""
        self.expect(r"\(Pdb\) |>>> |\.\.\. ")
        self.press(keys)
        return self.expect(expected)


_EVERY_WAY = """
import code, threading, weakref
class Batch: pass
def run():
    turns, going = 0, True
    print("runs", flush=True)
    while going:
        turns += 1
        time.sleep(0.01)
    return turns
def block(pipe):
    shard, batch = 7, Batch()
    gone = weakref.ref(batch)
    print("blocks", flush=True)
    data = os.read(pipe, 1)
    del batch
    return data, gone() is None
def double(number):
    return 2 * number
def stop():
    answer = 20
    breakpoint()
    answer += 1
    answer = double(answer)
    return answer
def crash(path):
    raise ValueError("shard 7 is corrupt")

if rank == 0:
    print("ran", run() > 0, sys.gettrace(), code.OURS, sys.modules["code"] is code)
    until("go")
elif rank == 1:
    reader, writer = os.pipe()
    print("read", block(reader))
    print("then", block(reader))
    until("go")
else:
    print("answer", stop())
    thread = threading.Thread(target=stop); thread.start(); thread.join()
    until("crash")
    crash("shard-7.bin")
"""


def check_every_way_in(lab, python=sys.executable):
    """A rank that runs, one that is blocked, a breakpoint in two threads, and a crash."""
    lab.plain("OURS = True", "code.py")  # pdb imports the standard library's.
    job = lab.tracker("run", "-n", 3, "--debug", python, lab.plain(WAIT + _EVERY_WAY))
    job.expect(r"^Held: rank 2 at train.py:26 in stop has reached breakpoint\(\)$")
    job.expect("runs"), job.expect("blocks")
    shown = lab.tracker("stacks", "--locals", "--rank", 1).ends().out
    assert re.search(r"Variables at train.py:19 in block:\n    pipe = \d+\n    shard = 7\n    batch = <Batch>\n", shown)

    with Terminal(lab) as terminal:
        terminal.type("p answer\n", "^20$")
        terminal.type("import time; print('sleeps'.upper()); time.sleep(600)\n", "^SLEEPS$")
        terminal.press("\x03")
        terminal.expect("KeyboardInterrupt")
        terminal.type("break double\n", "Breakpoint 1 at")
        terminal.type("continue\n", r"double\(\)")
        terminal.type("number = 50\n")
        terminal.type("interact\n")
        terminal.type("print(number + 1)\n", "^51$")
        terminal.type("\x04")
        terminal.type("quit\n", "rank 2 goes on")
        terminal.process.ends()
    job.expect("answer 100$")
    eventually(lambda: job.err.count("Held: rank 2") == 2, "the other thread's breakpoint")
    assert "(Pdb) p answer\n21\n" in piped(lab, "until 28\np answer\n").out

    out = piped(lab, "p turns > 0\ngoing = False\n", "--rank", 0).out
    assert "run()" in out and "\nTrue\n" in out and "blocked" not in out
    job.expect("ran True None True True$")

    os_write = "os.write(writer, b'x')"
    out = piped(lab, f"p shard\n{os_write}\nnext\np data\ncontinue\n", "--rank", 1).out
    assert "blocked in native code" in out and "\n7\n" in out and "\nb'x'\n" in out
    job.expect(r"read \(b'x', ")
    eventually(lambda: job.out.count("blocks") == 2)
    assert "batch = <Batch>" in lab.tracker("stacks", "--locals", "--rank", 1).ends().out
    with open(f"/proc/{_pid_of(lab, 1)}/fd/{re.search(r'writer = (.*)', shown)[1]}", "wb") as pipe:
        pipe.write(b"y")
    job.expect(r"then \(b'y', True\)")  # Reading the variables has kept nothing alive.

    lab.touch("crash")
    job.expect("^Held: rank 2 at train.py:31 in crash has raised ValueError: shard 7 is corrupt$")
    assert "path = 'shard-7.bin'" in lab.tracker("stacks", "--locals", "--rank", 2).ends().out
    assert "\n'shard-7.bin'\n" in piped(lab, "p path\n").out
    assert re.search(
        r"First failure: rank 2 .*: ValueError: shard 7.*\n.*\n  Its variables: path = 'shard-7", job.ends(1).err
    )


def _pid_of(lab, rank):
    return next(one["pid"] for one in lab.json("status")["workers"] if one["rank"] == rank)
