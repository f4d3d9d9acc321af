"""The commands of docs/tutorial.md, in its order, print what it shows below them."""

import re
import shlex

from support.debugged import piped
from support.lab import ROOT

BLOCKS = re.findall(r"```sh\ntracker (.*)\n```\n```\n((?:.*\n)+?)```", (ROOT / "docs/tutorial.md").read_text())


def test_the_tutorial_is_true(lab):
    commands = {command.split()[0] for command, _ in BLOCKS}
    assert commands == {"run", "report", "stacks", "debug", "status", "profile", "stop", "ls"}
    (lab.folder / "examples").symlink_to(ROOT / "examples")
    job = None
    for command, shown in BLOCKS:
        if command == "debug":
            process = piped(lab, "".join(re.findall(r"^\(Pdb\) (.*\n)", shown, re.M)))
            job.ends()
        elif command.endswith("&"):
            process = job = lab.tracker(*shlex.split(command.removesuffix("&")))
        else:
            process = lab.tracker(*shlex.split(command))
            process.ends(1 if command.endswith("crash") else 0, seconds=120)
        for line in shown.splitlines():
            process.expect(".*".join(re.escape(part.strip()) for part in line.split("…")), seconds=120)
