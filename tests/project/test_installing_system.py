"""The product as users get it: outside the checkout, and with nothing but its own dependencies."""

import json
import os
import re
import shutil
import sys

import pytest

from support.lab import IDLE, ROOT, eventually
from support.network import need

SOURCES = ("pyproject.toml", "README.md", "LICENSE", "cluster_tracker.py", "proto", "tracker", "worker")


def copy(names, folder):
    folder.mkdir(exist_ok=True)
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def shell(lab, real_home):
    return lambda command, **options: lab.start("sh", "-ec", command, env={"HOME": real_home}, **options).ends(
        seconds=500
    )


def oldest_dependencies():
    block = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)[1]
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', block))
    if sys.version_info >= (3, 13):
        floors["grpcio"] = "1.66.2"  # The first with a wheel for it.
    return " ".join(f"{name}=={version}" for name, version in floors.items())


@pytest.mark.parametrize(
    "install",
    [
        "env/bin/pip wheel -q --no-deps ./source; env/bin/pip install -q *.whl",
        f"env/bin/pip install -q ./source {oldest_dependencies()}",
        "cd source; git init -q; git add .; git -c user.name=t -c user.email=t@localhost commit -qm t; cd ..; "
        "env/bin/pip install -q git+file://$PWD/source",
    ],
    ids=["wheel", "oldest dependencies", "git URL"],
)
def test_an_installed_copy_runs_the_main_job(lab, shell, install):
    need("git")
    copy(SOURCES, lab.folder / "source")
    shell(f"{sys.executable} -m venv env; {install}; rm -rf source")
    tracker, python, example = lab.folder / "env/bin/tracker", lab.folder / "env/bin/python", ROOT / "examples/hello.py"
    acks, by_file = [(rank, f"ack:{rank}") for rank in range(4)], {"TRACKER_ADDRESS_FILE": lab.address_file}
    server = lab.start(tracker, "serve", "-n", 4, "--host", "127.0.0.1", "--address-file", lab.address_file)
    script = lab.script(f"{IDLE}    log_tracker(f'ack:{{group.rank}}')")
    for one in [lab.start(python, script, env=by_file) for _ in range(4)]:
        one.expect("^rank")
    assert "Rejected (full)" in lab.start(python, example, env=by_file).ends(1).err
    assert "ack" not in lab.start(tracker, "status", env=by_file).ends().out
    lab.touch()
    assert sorted(server.ends().messages) == acks
    assert "Rejected (finished)" in lab.start(python, example, env=by_file).ends(1).err
    assert sorted(lab.start(tracker, "run", "-n", 4, "--", python, example).ends().messages) == acks
    assert "the extra [web]" in lab.start(tracker, "serve", "-n", 1, "--port", 0, "--http-port", 0).ends(2).err
    typed = {path.parent.name for path in lab.folder.glob("env/lib/*/site-packages/*/py.typed")}
    assert {"tracker", "worker", "tracker_proto"} <= typed


def test_the_dockerfiles_steps(lab, shell, network):
    """No container engine is needed: the build stage runs on what it copies, and the rest in a namespace."""
    text = (ROOT / "Dockerfile").read_text().replace("/opt/tracker", str(lab.folder / "opt"))
    build, final = text.split("\n\nFROM ")
    copied = [name for line in re.findall(r"^COPY (.*) \S+$", build, re.M) for name in line.split()]
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().split())
    shell(re.search(r"^RUN (.*)", build, re.M)[1], cwd=copy(copied, lab.folder / "src"))
    shutil.rmtree(lab.folder / "src")

    def words(instruction):
        return json.loads(re.search(rf"^{instruction} .*?(\[.*\])", final, re.M)[1])

    inside = {"prefix": network.host("box", "10.77.0.1"), "env": {"PATH": f"{lab.folder}/opt/bin:{os.environ['PATH']}"}}
    assert int(re.search(r"^USER (\d+)", final, re.M)[1]) > 0
    lab.start(*words("HEALTHCHECK"), **inside).ends(1)
    server = lab.start(*words("ENTRYPOINT"), *words("CMD"), "--http-port", 8080, **inside)
    eventually(lambda: lab.start(*words("HEALTHCHECK"), **inside).wait() == 0)
    lab.start(
        "python",
        ROOT / "examples/hello.py",
        prefix=inside["prefix"],
        env={**inside["env"], "TRACKER_ADDRESS": "localhost"},
    )
    assert server.ends().messages == [(0, "ack:0")]
