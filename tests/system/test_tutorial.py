"""The commands of docs/tutorial.md, in its order, print what it shows below them."""

import re
import shlex

from support.lab import ROOT

BLOCKS = re.findall(r"```sh\ntracker (.*)\n```\n```\n((?:.*\n)+?)```", (ROOT / "docs/tutorial.md").read_text())


def test_the_tutorial_is_true(lab):
    assert {command.split()[0] for command, _ in BLOCKS} == {"run", "report", "status", "profile", "stop", "ls"}
    (lab.folder / "examples").symlink_to(ROOT / "examples")
    for command, shown in BLOCKS:
        process = lab.tracker(*shlex.split(command.removesuffix("&")))
        if not command.endswith("&"):
            process.ends(1 if command.endswith("crash") else 0, seconds=120)
        for line in shown.splitlines():
            process.expect(".*".join(re.escape(part.strip()) for part in line.split("…")), seconds=120)
