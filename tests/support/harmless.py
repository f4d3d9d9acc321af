"""Awkward scripts, which would show the probe or a parked process if anything could.

Each runs under plain Python, under `tracker run`, and after a warm restart, and must print, write and exit alike, and
leave the same processes running. tests/agent/test_like_torchrun_system.py adds the real torchrun.
"""

import os
import re
import sys
import textwrap
from dataclasses import dataclass, field

from support.lab import TRACKER, eventually, is_alive

# Every script begins here. It imports a stand-in for a framework, and holds back the generation before the warm one.
_GATE = """
    import os, time
    began = time.time()
    import heavy
    def enter(name):
        if name == "__main__" and os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "1":
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                while not os.path.exists("../go"): time.sleep(0.02)
                os._exit(3)
            assert heavy.IMPORTED_AT < began, "the restart was cold"
    """
_HEAVY = "import time; IMPORTED_AT = time.time()"
_LAUNCHERS_VARIABLES = "TRACKER_ TORCH MASTER_ RANK WORLD_ LOCAL_ GROUP_ ROLE_ OMP_ PYTHONPATH".split()  # noqa: SIM905
TORCHRUN_FLAGS = "--standalone", "--local-addr=127.0.0.1"
_TAG = re.compile(r"^\S+ \[rank 0 \S+\] ")
_SHADOWED = ("json", "select", "tokenize", "traceback", "struct", "worker")


@dataclass
class Script:
    code: str
    status: int = 0
    """As a shell gives it."""
    arguments: tuple = ("train.py",)
    files: dict = field(default_factory=dict)
    """`own/` is on PYTHONPATH."""
    leaves: bool = False
    """It leaves processes running, whose ids are in `../RUN.pids`. They wait for `../released`, and print `done`."""


SCRIPTS = {
    "surroundings": Script(
        f"""
        import sys
        print(sorted(sys.modules), sys.argv, sys.orig_argv, sys.path, sys.flags, __name__, __spec__)
        import gc, json, os, select, signal, sitecustomize, threading
        print(json.MINE, select.MINE, sitecustomize.MINE, threading.enumerate()[1:], gc.isenabled(), gc.get_threshold())
        print(sys.excepthook is sys.__excepthook__, sys.gettrace(), sys.getprofile(), sys.getswitchinterval())
        print([signal.getsignal(n) for n in (2, 13, 15, signal.SIGURG)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(sorted(name for name in os.environ if not name.startswith({tuple(_LAUNCHERS_VARIABLES)})))
        print([os.open(".", os.O_RDONLY) for _ in range(3)], os.umask(0), input(), repr(sys.stdin.read()))
        sys.exit(7)
        """,
        status=7,
        arguments=("-X", "dev", "train.py", "--lr", "a b", ""),
        files={
            "json.py": "MINE = 'my json'",
            "own/select.py": "MINE = 'my select'",
            "own/sitecustomize.py": "import os; MINE = os.environ.get('MASTER_ADDR', '127.0.0.1')",
        },
    ),
    "fork": Script(
        """
        import os, sys
        if __name__ == "__main__":
            if not os.fork(): os._exit(0)  # Before `warnings` or `re` is loaded.
            os.wait()
        import multiprocessing, re, subprocess, threading, warnings
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *more: print(category.__name__)
        def work(): print("worked")
        if __name__ == "__main__":
            for _ in range(5):
                if not os.fork(): sys.exit(0)
                assert os.wait()[1] == 0
            for method in ("fork", "spawn", "forkserver"):
                (child := multiprocessing.get_context(method).Process(target=work)).start()
                child.join()
                print(method, child.exitcode)
            print(subprocess.run([sys.executable, "-c", "exit(4)"]).returncode)
            assert all(isinstance(message, re.Pattern | None) for _, message, *_ in warnings.filters)
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            if not os.fork(): os._exit(0)  # This one has earned its warning.
        """,
        arguments=("-X", "dev", "train.py"),
    ),
    "signals": Script(
        """
        import ctypes, os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)
        print(signal.sigwait([signal.SIGUSR1]), ctypes.CDLL(None).usleep(600_000), ctypes.PyDLL(None).sleep(3))
        for number in (signal.SIGURG, signal.SIGALRM): signal.signal(number, lambda number, frame: print(number))
        os.kill(os.getpid(), signal.SIGURG)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
        """,
        status=143,
    ),
    "descriptors": Script(
        """
        import ctypes, os, resource, signal, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def dump():
            signal.raise_signal(signal.SIGURG)
            ctypes.string_at(0)
        def in_child(take):
            if not os.fork():
                take()
                dump()
            print(os.wait()[1])
        held = [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2]
        def reopen():
            os.closerange(3, 256)
            os.open("opened", os.O_CREAT | os.O_WRONLY)
        def replace():
            file = os.open("replaced", os.O_CREAT | os.O_WRONLY)
            for number in [2, *held]: os.dup2(file, number)
        in_child(reopen)
        in_child(replace)
        reopen()
        signal.raise_signal(signal.SIGURG)
        replace()
        dump()
        """,
        status=139,
    ),
    "own faulthandler": Script(
        """
        import ctypes, faulthandler, os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(os.open("../crash" + os.environ["RUN"], os.O_CREAT | os.O_WRONLY), all_threads=False)
        os.closerange(100, 100_000)
        if not os.fork(): ctypes.string_at(0)
        print(os.wait()[1], open("../crash" + os.environ["RUN"]).readline())
        """
    ),
    "hook": Script(
        """
        import sys
        sys.excepthook = lambda *error: (print("requeued"), sys.exit(0))
        raise KeyError
        """
    ),
    "a finaliser has the last word": Script(
        """
        import atexit, os, threading, time
        class Last:
            def __del__(self, sleep=time.sleep, exit=os._exit): sleep(1.5); exit(0)
        last = Last()
        atexit.register(print, "handler")
        threading.Timer(0.5, print, ["thread"]).start()
        raise KeyError
        """
    ),
    "an ignored exception": Script(
        """
        import atexit, sys, time
        class Slow:
            def __del__(self, sleep=time.sleep): sleep(1.5)
        slow, unflushed = Slow(), open("buffered", "w")
        unflushed.write("kept")
        def steps(): yield 1 / 0  # Its frame has no caller, like the one that Cython makes up for `__dealloc__`.
        try: next(steps())
        except ZeroDivisionError as error: sys.last_value = error.with_traceback(error.__traceback__.tb_next)
        atexit.register(print, "handler")
        """
    ),
    "a module raises": Script(
        """
        import atexit, os, sys
        print(sys.argv, sys.path[0], __spec__.name)
        unflushed = open("buffered", "w")
        unflushed.write("kept")
        atexit.register(print, "handler")
        os.mkdir("gone"); os.chdir("gone"); os.rmdir("../gone")
        raise KeyError(3)
        """,
        status=1,
        arguments=("-m", "train", "-x"),
        files={f"{name}.py": "open(__file__ + '.ran', 'w'); raise ImportError" for name in _SHADOWED},
    ),
    "memory": Script(
        """
        import gc, os, sys, time
        class Tensor:
            def __del__(self): print("freed")
        def step():
            held = Tensor()
            try: raise KeyError
            except KeyError: time.sleep(1.2)
        step()
        print("after")
        def dive(depth):
            try: return dive(depth + 1)
            except RecursionError: time.sleep(0.3); return depth
        gc.disable()
        sys.setrecursionlimit(8)
        time.monotonic = time.time = os.fstat = None  # As a test's mock might.
        time.sleep(1.2)
        sys.setrecursionlimit(500)
        print(dive(0), gc.isenabled())
        (unflushed := open("never flushed", "w")).write("lost")
        os._exit(5)
        """,
        status=5,
    ),
    "lines": Script(
        """
        import json, os, sys
        print(json.dumps({"ids": list(range(40_000))}))
        print("id=1 text=first\\rsecond")
        for number in range(3000): print(number, file=sys.stderr if number % 3 else sys.stdout)
        os.write(2, "été 雪\\n".encode())
        print("no end of line", end="")
        """
    ),
    "own modules": Script(
        """
        import logging, random, tracker, worker
        print(tracker.MINE, worker.MINE, random.MINE, logging.MINE)
        """,
        files={f"own/{name}.py": "MINE = __name__" for name in ("tracker/__init__", "worker", "random", "logging")},
    ),
    "leftovers": Script(
        """
        import os, subprocess, sys
        wait = "until [ -e ../released ]; do sleep 0.02; done"
        packer = subprocess.Popen(f"{wait}; sort | gzip -n | cksum > archive", shell=True, stdin=subprocess.PIPE)
        packer.stdin.write(b"b\\na\\n")
        packer.stdin.close()
        copier = subprocess.Popen(["nohup", "sh", "-c", f"{wait}; cp train.py copy; echo copied >&2"])
        evaluation = subprocess.Popen([sys.executable, "evaluate.py"], start_new_session=True, stdin=subprocess.DEVNULL)
        while not os.path.exists("evaluating"): pass
        print(packer.pid, copier.pid, evaluation.pid, file=open(f"../{os.environ['RUN']}.pids", "w"))
        print("trained")
        """,
        files={
            "evaluate.py": """
                import os, sys, time, types
                sys.modules["torch"] = types.ModuleType("torch")
                time.sleep(1.5)  # The probe has told of that.
                open("evaluating", "w")
                while not os.path.exists("../released"): time.sleep(0.02)
                print("done")
                print("score", file=open("score", "w"), flush=True)
                """
        },
        leaves=True,
    ),
    "exec": Script(
        """
        import os, sys
        os.makedirs("deeper")
        os.chdir("deeper")
        os.environ["MINE"] = "set"
        code = "import os, sys; print(os.environ['MINE'], input(), os.open('.', 0), file=open('out', 'w'))"
        print("before")
        os.execv(sys.executable, [sys.executable, "-c", code])
        """
    ),
}


def check(lab, name, python=sys.executable, with_torchrun=False):
    script = SCRIPTS[name]
    prefixes = {"plain": (), "cold": (TRACKER, "run", "--")}
    if with_torchrun:  # It is a Python too, and must not meet the script's modules.
        prefixes["torchrun"] = sys.executable, "-I", "-m", "torch.distributed.run", *TORCHRUN_FLAGS, "--no-python"
    else:
        prefixes["warm"] = TRACKER, "run", "--max-restarts=1", "--preload=heavy", "--"
    runs = {way: _start(lab, way, script, [*prefix, python]) for way, prefix in prefixes.items()}
    if "warm" in runs:
        runs["warm"].expect("are parked")
        lab.touch()
    try:
        left = {way: _left_running(lab, way, run, script) for way, run in runs.items()}
    finally:
        lab.touch("released")
    for way, run in runs.items() if script.leaves else ():
        assert len(left[way]) == 3, f"{way} has ended some"
        eventually(lambda way=way: not any(map(is_alive, left[way])))
        eventually(lambda run=run: "done" in run.out and "copied\n" in run.err)
    plain, *others = (_outcome(lab.folder / way, run, script) for way, run in runs.items())
    assert plain["status"] == script.status and plain["stdout"] + plain["stderr"]
    for way, outcome in zip(list(runs)[1:], others, strict=True):
        if way == "torchrun":  # It exits with 1 for any failure, and its own lines have no mark.
            printed = iter(outcome["stderr"])
            assert all(line in printed for line in plain["stderr"])
            assert outcome == {**plain, "status": int(bool(script.status)), "stderr": outcome["stderr"]}
        else:
            assert outcome == plain, way
            assert ("First failure" in runs[way].err.rpartition("restarting")[2]) == bool(script.status)


def _left_running(lab, way, run, script):
    run.wait()
    pids = (lab.folder / f"{way}.pids").read_text().split() if script.leaves else ()
    return [pid for pid in map(int, pids) if is_alive(pid)]


def _start(lab, way, script, command):
    folder = lab.folder / way
    (folder / "own").mkdir(parents=True)
    for name, text in _sources(script).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    own = {"PYTHONPATH": folder / "own"} if any(name.startswith("own/") for name in script.files) else {}
    (typed := folder.with_suffix(".stdin")).write_text("first\nsecond\n")
    with open(typed) as stdin:
        # As torchrun does, the launcher turns the buffering of stdout off.
        env = {"RUN": way, "PYTHONUNBUFFERED": 1, **own}
        return lab.start(*command, *script.arguments, env=env, cwd=folder, stdin=stdin)


def _sources(script):
    return {
        "train.py": "import gate; gate.enter(__name__)" + textwrap.dedent(script.code),
        "gate.py": _GATE,
        "heavy.py": _HEAVY,
        **script.files,
    }


def _outcome(folder, run, script):
    status = run.wait()
    out, err = run.out.splitlines(), run.dated_err.splitlines()
    if folder.name in ("cold", "warm"):  # What a leftover prints has no tag.
        out = [_TAG.sub("", line) for line in out]
        err = [_TAG.sub("", line) for line in err if _TAG.match(line) or line == "copied"]
    paths = {os.path.relpath(path, folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        "status": 128 - status if status < 0 else status,
        "stdout": _lines(folder, out),
        "stderr": _lines(folder, err),
        "files": {
            name: path.read_text()
            for name, path in paths.items()
            if name not in _sources(script) and ".pyc" not in name
        },
    }


def _lines(folder, lines):
    return [re.sub(r"0x[0-9a-f]+", "0x", line.replace(str(folder), "")) for line in lines if line.strip()]
