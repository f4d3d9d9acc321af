"""Puts train.py through five faults, on four hosts, and never helps it. Needs root, for network namespaces.

sudo .venv/bin/python examples/healing/storm.py
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HOSTS = ("gpu1", "gpu2", "gpu3", "gpu4")
TRAIN = sys.executable, str(Path(__file__).with_name("train.py").resolve())
TRACKER = sys.executable, "-m", "tracker"
EVERYWHERE = "--job llm-7b --address-file job --heartbeat-timeout 6 --grace 5"
ON_THE_FIRST = "--serve --world-size 4 --min-workers 2 --last-call 5 --grow --max-restarts 8 --hang-timeout 6"


class Cluster(contextlib.ExitStack):
    def __enter__(self):
        self.stem, self.launchers = f"storm-{os.getpid()}", {}
        for name in ("switch", *HOSTS):
            self.ip(f"netns add {self.stem}-{name}")
            self.callback(self.ip, f"netns delete {self.stem}-{name}")
        self.on_switch("link add lan up type bridge")
        for number, host in enumerate(HOSTS, 1):
            self.on_switch(f"link add name {host} up master lan type veth peer name eth0 netns {self.stem}-{host}")
            for words in (f"address add 10.77.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self.ip(f"-n {self.stem}-{host} {words}")
        return self

    def ip(self, words):
        subprocess.run(["ip", *words.split()], check=True)

    def on_switch(self, words):
        self.ip(f"-n {self.stem}-switch {words}")

    def inside(self, host):
        return (
            "ip",
            "netns",
            "exec",
            f"{self.stem}-{host}",
            "unshare",
            "-u",
            "sh",
            "-c",
            'hostname $0 && exec "$@"',
            host,
        )

    def launch(self, host, flags="", data=os.devnull, **options):
        run = *TRACKER, "run", *f"{EVERYWHERE} {flags}".split(), "--", *TRAIN, "--pause=0.1", f"--data={data}"
        self.launchers[host] = launcher = subprocess.Popen([*self.inside(host), *run], text=True, **options)
        self.callback(launcher.kill)
        return launcher

    def signal_rank(self, host, number):
        status = subprocess.check_output([*self.inside(HOSTS[0]), *TRACKER, "status", "--json", "--address-file=job"])
        os.kill(next(worker["pid"] for worker in json.loads(status)["workers"] if worker["host"] == host), number)


def storm(cluster):
    quiet = {"stderr": subprocess.DEVNULL}
    first = cluster.launch("gpu1", ON_THE_FIRST, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    printed = set()

    def until(pattern):
        for line in first.stdout:
            printed.update(re.findall(r"^\S+ \[rank .*", line))
            if re.match(r"tracker: |First failure|.*\] (step|final)", line):
                print(line.rstrip()[:200], flush=True)
            if found := re.search(pattern, line):
                return found
        sys.exit(f"The job ended before {pattern!r}")

    def recovers(ranks):
        until(f"a group of {ranks} formed")
        until(f"step .* on {ranks} ranks")

    print("=== gpu4 has lost its data, and always fails")
    for host in HOSTS[1:]:
        cluster.launch(host, data="/no/such/disk" if host == "gpu4" else os.devnull, **quiet)
    until("excluding gpu4")
    recovers(3)

    print("=== a rank on gpu2 crashes")
    cluster.signal_rank("gpu2", signal.SIGKILL)
    recovers(3)

    print("=== a rank on gpu3 hangs")
    cluster.signal_rank("gpu3", signal.SIGSTOP)
    recovers(3)

    print("=== gpu2 is preempted, and returns")
    cluster.launchers["gpu2"].terminate()
    recovers(2)
    cluster.launch("gpu2", **quiet)
    recovers(3)

    print("=== gpu2's link is cut, and heals")
    cluster.on_switch("link set dev gpu2 nomaster")
    recovers(2)
    cluster.on_switch("link set dev gpu2 master lan")
    recovers(3)

    loss = float(until(r"final loss (\S+)")[1])
    until("the job has finished")
    print("exit statuses", {host: launcher.wait() for host, launcher in cluster.launchers.items()})
    kept = subprocess.check_output([*TRACKER, "logs", "llm-7b"], text=True).splitlines()
    print(f"`tracker logs llm-7b` has {len(printed.intersection(kept))} of the {len(printed)} lines that were printed")
    return loss


def undisturbed():
    os.remove("checkpoint.pt")
    return float(subprocess.check_output([*TRACKER, "run", "-n", "4", "--", *TRAIN], text=True).split()[-1])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with Cluster() as cluster:
            healed = storm(cluster)
        del os.environ["GLOO_SOCKET_IFNAME"]
        print(f"loss {healed:.12f} after the storm, and {undisturbed():.12f} undisturbed")
