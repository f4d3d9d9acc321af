"""The Compose file and the Dockerfile, with no daemon and no registry."""

import json
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from support.lab import ROOT
from support.network import need

PYTHON = ROOT / ".venv-pythons/3.12"


def test_compose_reads_the_recipe_and_demands_a_token(lab):
    need("docker-compose")
    command = "docker-compose", "-f", ROOT / "deploy/compose.yaml", "config", "--format=json"
    assert "set TRACKER_TOKEN to a secret" in lab.start(*command).ends(1).err
    services = json.loads(lab.start(*command, env={"TRACKER_TOKEN": "s3cret"}).ends().out)["services"]
    tracker, worker = services["tracker"], services["worker"]
    assert {one["build"]["context"] for one in services.values()} == {str(ROOT)}
    assert str(worker["deploy"]["replicas"]) == tracker["command"][tracker["command"].index("--world-size") + 1]
    assert worker["environment"]["TRACKER_TOKEN"] == tracker["environment"]["TRACKER_TOKEN"] == "s3cret"
    assert (Path(worker["volumes"][0]["source"]) / "hello.py").exists()


def stand_in_for_the_base_image(root, real_home):
    """A shell, useradd and Python, with the wheels that the build will ask for."""
    shutil.copytree(PYTHON, root / "usr/local", symlinks=True, ignore=shutil.ignore_patterns("share", "include", "*.a"))
    programs = ["/bin/sh", shutil.which("useradd")]
    libraries = re.findall(
        r"/\S+(?= \(0x)", subprocess.check_output(["ldd", *programs, PYTHON / "bin/python"], text=True)
    )
    libc = Path(next(path for path in libraries if "/libc.so" in path)).parent
    for_wheels = [str(libc / name) for name in ("librt.so.1", "libstdc++.so.6", "libgcc_s.so.1")]
    for path in {*programs, *libraries, *for_wheels} - {path for path in libraries if str(PYTHON) in path}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    for folder in ("etc", "tmp", "home"):
        (root / folder).mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    source = shutil.copytree(ROOT, root.parent / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    wanted = f"{source}[web,etcd,reflection]", "setuptools"
    subprocess.run(
        ["env", f"HOME={real_home}", PYTHON / "bin/python", "-m", "pip", "download", "-qd", root / "wheels", *wanted],
        check=True,
    )


@pytest.mark.timeout(400)
def test_the_image_builds_and_runs_a_job_as_its_user(lab, network, real_home):
    need("buildah", "useradd", root=True)
    stand_in_for_the_base_image(lab.folder / "base", real_home)
    (lab.folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    (lab.folder / "registries.conf").write_text("")
    policy, alone = "--signature-policy=policy.json", network.host("builder", "10.77.0.1")
    store = (
        f"--root={lab.folder}/store",
        f"--runroot={lab.folder}/run",
        "--storage-driver=vfs",
        "--registries-conf=registries.conf",
    )

    def buildah(*words):
        return (
            lab.start("buildah", *store, *words, prefix=alone, env={"BUILDAH_ISOLATION": "chroot"})
            .ends(seconds=300)
            .out
        )

    base = buildah("from", policy, "scratch").strip()
    buildah("copy", base, "base", "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin", base)
    buildah("commit", policy, "--rm", base, re.search(r"FROM (\S+)", (ROOT / "Dockerfile").read_text())[1])
    # Otherwise buildah asks for more than a confined root may have.
    most = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[1] for name in ("nofile", "nproc")}
    ulimits = [f"--ulimit={name}={limit}:{limit}" for name, limit in most.items()]
    buildah("build", policy, *ulimits, "--pull=never", "--format=docker", "-t", "cluster-tracker", ROOT)
    assert json.loads(buildah("inspect", "--type=image", "cluster-tracker"))["Docker"]["config"]["Entrypoint"] == [
        "tracker"
    ]
    container = buildah("from", policy, *ulimits, "--pull=never", "cluster-tracker").strip()
    code = "import os, worker; worker.log_tracker(f'rank {worker.bootstrap().rank} as {os.getuid()}')"
    out = buildah("run", container, "--", "tracker", "run", "-n", 2, "python", "-c", code)
    assert sorted(re.findall(r"rank \d as \d+", out)) == ["rank 0 as 10001", "rank 1 as 10001"]
