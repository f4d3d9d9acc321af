"""A script with the probe, and a socket that stands in for the launcher's."""

import json
import socket
import sys
import tempfile

from support.lab import PATIENCE
from worker._probe import startup


class Probed:
    def __init__(self, lab, code, python=sys.executable, prefix=()):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/agent")
            listener.listen()
            listener.settimeout(PATIENCE)
            env = {"TRACKER_AGENT": f"{folder}/agent", "PYTHONPATH": startup.__path__[0]}
            self.process = lab.start(python, lab.plain(code), env=env, prefix=prefix)
            self._socket = listener.accept()[0]
        self._socket.settimeout(PATIENCE)
        self._lines = self._socket.makefile()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._lines.close()
        self._socket.close()

    def until(self, condition):
        """Returns the next message that meets it."""
        return next(filter(condition, (json.loads(line) for line in self._lines if line.startswith("{"))))

    def ask(self):
        self._socket.send(b"?")
        return self.until(lambda message: message.get("is_answer"))


_WAIT = "import atexit, os, sys, time\ndef wait():\n    print('waits', flush=True); time.sleep(600)\n"
_THREAD = "import threading; threading.Thread(target=wait).start()"
# What each script does, and whether it is then exiting, leaving, and ending with an exception.
ENDINGS = {
    "it runs": ("wait()", (False, False, False)),
    "it has set last_value": (
        "try: 1 / 0\nexcept Exception as error: sys.last_value = error\nwait()",
        (False, False, False),
    ),
    "a thread does its work": (_THREAD, (True, False, False)),
    "a thread outlasts its exception": (f"{_THREAD}; 1 / 0", (True, False, True)),
    "a handler runs": ("atexit.register(wait); sys.exit(7)", (True, True, False)),
    "a handler runs after threads": ("import threading; atexit.register(wait)", (True, True, False)),
    "a handler follows an exception": ("atexit.register(wait); 1 / 0", (True, True, True)),
}


def check_ending(lab, name, python=sys.executable):
    code, expected = ENDINGS[name]
    with Probed(lab, _WAIT + code, python) as probed:
        probed.process.expect("waits")
        if expected[0]:
            probed.until(lambda message: message.get("is_exiting"))  # It is told unasked.
        sample = probed.ask()
    is_uncaught = "raised" in sample and sample["raised"]["is_uncaught"]
    assert (sample["is_exiting"], sample.get("is_leaving", False), is_uncaught) == expected
