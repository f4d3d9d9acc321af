"""What a listener on the link between two hosts sees, for each way of starting a job, and what a stranger is sent."""

import json
import sys

import pytest

from support.etcd import Etcd
from support.lab import eventually
from support.network import Capture, need

LINE = "a-line-that-only-the-job-may-read"
SAYS = f"with bootstrap(): log_tracker({LINE!r})"
PRINTS = f"print({LINE!r})"


class Link:
    """`near` has the tracker. The two share a home, so the user's own token is the one at stake."""

    def __init__(self, lab, network):
        self.lab = lab
        (names := lab.folder / "names").write_text("127.0.0.1 localhost\n10.77.0.1 near\n10.77.0.2 far\n")
        hosts = [network.host(name, f"10.77.0.{n}", hosts_file=names) for n, name in enumerate(("near", "far"), 1)]
        self.near, self.far = ({"prefix": host} for host in hosts)
        self.tokens = []

    def serve(self, *flags):
        tracker = self.lab.serve(1, "--port", 29600, *flags, host=None, **self.near)
        self.tokens.append(self.lab.published.token)
        return tracker

    def launchers(self, *flags, variables=lambda number: {}):
        first = self.lab.run(1, PRINTS, *(flag.format(0) for flag in flags), env=variables(0), **self.near)
        first.expect("listening")
        self.lab.run(1, PRINTS, *(flag.format(1) for flag in flags), env=variables(1), **self.far).ends()
        return first


def an_address_file(link):
    tracker = link.serve()
    link.lab.worker(SAYS, **link.far).ends()
    return tracker


def an_address(link):
    tracker = link.serve()
    link.lab.python(SAYS, env={"TRACKER_ADDRESS": "near"}, **link.far).ends()
    return tracker


def a_rank_that_dials(link):
    tracker = link.serve()
    link.lab.run(1, f"del os.environ['TRACKER_LOCAL']\n{SAYS}", "--address", "near", **link.far).ends()
    return tracker


def a_list_of_hosts(link):
    return link.launchers("--hosts", "near,far")


def a_scheduler(link):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
    nodes = dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"], "near,far")
    return link.launchers(variables=lambda number: {**step, **nodes, "SLURM_PROCID": number})


def torchruns_flags(link):
    return link.launchers("--nnodes=2", "--node-rank={}", "--master-addr=near")


def torchruns_rendezvous(link):
    pytest.importorskip("torch")
    tracker = link.serve()
    flags = "--rdzv-backend=tracker", "--rdzv-endpoint=near:29600", "--nnodes=1", "--no-python"
    link.lab.start(sys.executable, "-m", "torch.distributed.run", *flags, "true", **link.far).ends()
    tracker.ends()


def worker_args(link):
    code = """
        import json, tracker
        with tracker.Tracker(1) as embedded:
            done = embedded.run()
            print(json.dumps(embedded.worker_args()), flush=True)
            done.result()
        """
    tracker = link.lab.python(code, **link.near)
    arguments = json.loads(tracker.expect("^{.*}$")[0])
    link.tokens.append(arguments["token"])
    link.lab.python(SAYS.replace("()", f"(**{arguments})", 1), **link.far).ends()
    return tracker


def the_operators_commands(link):
    tracker = link.serve("--linger", "forever")
    link.lab.worker(SAYS, **link.near).ends()
    assert LINE in link.lab.tracker("logs", "--address", "near", **link.far).ends().out
    link.lab.tracker("stop", **link.far).ends()
    return tracker


def a_standby(link):
    """It learns the job's token only as it takes over, long after its port has opened."""
    need("etcd")
    lab = link.lab
    state = f"etcd://127.0.0.1:{Etcd(lab, 1, **link.near).ports[0]}/job"
    leader = link.serve("--state", state)
    standby = lab.serve(1, "--state", state, host=None, **link.near)
    member = lab.worker(f"with bootstrap(): print('up', flush=True); until('go'); log_tracker({LINE!r})", **link.far)
    member.expect("^up")
    leader.kill()
    eventually(lambda: lab.port != 29600, "the takeover")
    lab.touch()
    member.ends()
    return standby


WAYS = [
    an_address_file,
    an_address,
    a_rank_that_dials,
    a_list_of_hosts,
    a_scheduler,
    torchruns_flags,
    torchruns_rendezvous,
    worker_args,
    the_operators_commands,
    a_standby,
]


def overheard(lab, network, way):
    """Whether the line, a token and a call's name can be read."""
    link = Link(lab, network)
    capture = Capture(lab, link.far["prefix"], "10.77.0.1")
    if tracker := way(link):
        assert LINE in tracker.ends().out
    own = lab.folder / "home/.config/cluster-tracker/token"
    tokens, seen = link.tokens + ([own.read_text().strip()] if own.exists() else []), capture.finish()
    assert tokens and (b".tracker.invalid" in seen or b"PRI * HTTP/2" in seen), "no call has crossed the link"
    return LINE.encode() in seen, any(token.encode() in seen for token in tokens), b"cluster_tracker.v1" in seen


@pytest.mark.parametrize("way", WAYS)
def test_nothing_can_be_read(lab, network, way):
    assert overheard(lab, network, way) == (False, False, False)


@pytest.mark.parametrize("way", [an_address_file, worker_args])
def test_under_the_variable_the_listener_reads_it_all(lab, network, way, monkeypatch):
    monkeypatch.setenv("TRACKER_PLAINTEXT", "on")
    assert overheard(lab, network, way) == (True, True, True)


def test_under_the_flag_the_listener_reads_it_all(lab, network):
    assert overheard(lab, network, lambda link: link.launchers("--hosts", "near,far", "--plaintext")) == (True,) * 3


@pytest.mark.parametrize("shares_home", [True, False])
def test_a_launcher_that_only_knows_the_jobs_name_gets_nobody_elses_lines(lab, network, shares_home):
    code = """
        try:
            with bootstrap() as group:
                if group.rank == 0:
                    print("a private line")
                    raise ValueError("a private cause")
                group.barrier()
        except worker.PeerFailed as failure:
            with open("draft", "w") as file:
                file.write(f"{failure.rank} {failure.kind} {failure} {failure.last_lines}")
            os.rename("draft", "heard")
        """
    hosts = [network.host(f"n{n}", f"10.77.0.{n + 1}") for n in range(2)]
    code = f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\nif True:{code}"
    homes = [lab.folder / "home", lab.folder / ("home" if shares_home else "other")]
    flags = "--nnodes", 2, "--master-addr", "10.77.0.1", "--node-rank"
    first = lab.run(1, code, *flags, 0, prefix=hosts[0], env={"HOME": homes[0]})
    first.expect("listening")
    second = lab.run(1, code, *flags, 1, prefix=hosts[1], env={"HOME": homes[1]})
    told = second.ends(1).err + (lab.folder / "heard").read_text()
    assert "0 exception First failure: rank 0 on n0" in told
    assert ("private" in told, "a private cause" in first.ends(1).err, "refused" in first.err) == (
        shares_home,
        True,
        False,
    )
