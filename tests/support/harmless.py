"""Healthy scripts that would show a probe's presence, if anything could."""

import sys

SCRIPTS = {
    "surroundings": """
        import signal, sys, threading
        import json  # The script's own json.py must win.
        print(json.MINE, sys.path[1:], threading.enumerate()[1:], sys.excepthook is sys.__excepthook__, sys.gettrace())
        print(signal.getsignal(signal.SIGURG), signal.pthread_sigmask(signal.SIG_BLOCK, []))
        import sitecustomize
        print(sitecustomize.MINE)
        sys.exit(7)
        """,
    "fork": """
        import multiprocessing, os, re, sys, threading, warnings
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *more: print(category.__name__, flush=True)
        def work(): print("worked", flush=True)
        if __name__ == "__main__":
            for _ in range(20):
                if not os.fork(): sys.exit(0)
                assert os.wait()[1] == 0
            for method in ("fork", "spawn", "forkserver"):
                (child := multiprocessing.get_context(method).Process(target=work)).start()
                child.join()
                print(method, child.exitcode, flush=True)
            assert all(isinstance(message, re.Pattern | str | None) for _, message, *_ in warnings.filters)
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            if not os.fork(): os._exit(0)  # This one has earned its warning.
        """,
    "signals": """
        import ctypes, os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)
        print(signal.sigwait([signal.SIGUSR1]), ctypes.CDLL(None).usleep(900_000), ctypes.PyDLL(None).sleep(4))
        """,
    "descriptors": """
        import os, time
        os.closerange(3, 100)
        with open("mine", "w+") as file:
            time.sleep(1.5)
            print(repr(file.read()), os.path.getsize("mine"))
        """,
    "hook": """
        import sys
        sys.excepthook = lambda *error: (print("requeued"), sys.exit(0))
        raise KeyError
        """,
    "lifetimes": """
        import time
        class Tensor:
            def __del__(self): print("freed")
        def step():
            held = Tensor()
            try: raise KeyError
            except KeyError: time.sleep(1.2)
        step()
        print("after")
        """,
}


def check(lab, name, python=sys.executable):
    (lab.folder / "own").mkdir(exist_ok=True)
    lab.plain("MINE = 'my sitecustomize'", "own/sitecustomize.py")
    if name == "surroundings":
        lab.plain("MINE = 'my json'", "json.py")
    command, env = (python, "-X", "dev", lab.plain(SCRIPTS[name])), {"PYTHONPATH": lab.folder / "own"}
    runs = [lab.tracker("run", *flags, "--", *command, env=env) for flags in ((), ("--no-probe",))]
    probed, bare = ((run.wait(), run.messages) for run in runs)
    assert probed == bare
    assert bare[1] and bare[0] == (7 if name == "surroundings" else 0)
