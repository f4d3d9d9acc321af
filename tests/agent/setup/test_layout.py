"""Who hosts, how large the world is, and which machine this is. A cluster here is a table of names."""

import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.agent.setup import spec
from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.host_match import Machine
from tracker.agent.setup.layout import Role, Surroundings, decide
from tracker_proto.addresses import Address, as_ip
from worker._common.schedulers.found import Allocation, TaskIdentity

DNS = {f"n{n}": f"10.0.0.{n}" for n in range(1, 9)} | {
    "localhost": "127.0.0.1",
    "n1.lab": "10.0.0.1",
    "n1.office": "10.9.0.1",
}
ALONE, HOSTS, IF_FIRST, JOINS = Role.ALONE, Role.HOSTS, Role.HOSTS_IF_FIRST, Role.JOINS


def machine(name, address=None, **own_names):
    names = DNS | own_names

    def resolve(hosts):
        return {
            host: {host} if as_ip(host) else {names[host.lower()]} if host.lower() in names else set() for host in hosts
        }

    return Machine(name, lambda: {address or DNS[name], "127.0.0.1"}, resolve)


def listing(text, **more):
    return Allocation(text.split(","), **{"is_one_each": True, **more})


def slurm(text):
    return Allocation(text.split(","), job="7.0")


def task(number, size, **more):
    return TaskIdentity(str(number), size, "SIZE", **more)


def layout(on, allocation=None, task=None, has_address=False, **flags):
    own = machine(on) if isinstance(on, str) else on
    return decide(LaunchFlags.parse(flags), 1, Surroundings(own, task, allocation, "LIST", has_address=has_address))


C10D, STATIC = {"nodes": (2, 2), "endpoint": Address("n1", 29400)}, {"nodes": (2, 2), "master_addr": "n1"}
POD = {"scope": "set-workers-0-0"}


@pytest.mark.parametrize(
    ("found", "role", "launchers"),
    [
        (layout("n1"), ALONE, 1),
        (layout("n1", listing("n1,n2,n3,n4")), HOSTS, 4),
        (layout("n3", listing("n1,n2,n3,n4")), JOINS, 4),
        (layout("n1", listing("n1,N1,n1.lab,10.0.0.1,n2")), HOSTS, 2),
        (layout("n2", listing("n1,n1,n2,n2")), JOINS, 2),
        (layout("n1", listing("localhost,localhost"), task(1, None)), JOINS, 2),
        (layout(machine("n1", n1="127.0.1.1"), listing("n1,n2")), HOSTS, 2),
        (layout(machine("n1", "10.9.0.1"), listing("n1.lab,n1.office")), JOINS, 2),
        (layout(machine("gpu1.office", "10.9.0.9"), listing("gpu1.lab,n2")), JOINS, 2),
        (layout(machine("gpu1", "10.9.0.9"), listing("gpu1.lab,n2")), HOSTS, 2),
        (layout(machine("n1", "10.0.0.2"), listing("n1,10.0.0.2")), JOINS, 2),
        (layout(machine("n1", "192.168.0.1"), listing("n1,n2")), HOSTS, 2),
        (layout("n2", slurm("n1,n2"), task(0, 2, node=("n2", 0))), JOINS, 2),
        (layout("n1", slurm("n1,n2"), task(1, 3, node=("n1", 0))), HOSTS, 3),
        (layout("n1", slurm("n1,n2"), task(2, 3, node=("n1", 1))), JOINS, 3),
        (layout("n2", slurm("n1,n2,n3"), task(0, 2)), HOSTS, 2),
        (layout("n1", slurm("n1,n2"), task(0, 1)), ALONE, 1),
        (
            layout(
                machine("set-workers-0-0", "10.1.0.2"),
                listing("set-lead-0-0.set"),
                task("0-0", None, **POD),
                world_size=2,
            ),
            JOINS,
            1,
        ),
        (
            layout(machine("train-0", "10.1.0.2"), listing("n8"), task(0, None, scope="train-0"), world_size=2),
            HOSTS,
            1,
        ),
        (layout("n1", **C10D), IF_FIRST, 2),
        (layout("n2", **C10D), JOINS, 2),
        (layout("n2", **C10D, is_host=True), HOSTS, 2),
        (layout("n1", slurm("n1,n2"), task(1, 2), **C10D), IF_FIRST, 2),
        (layout("n1", **STATIC, node_rank=0), HOSTS, 2),
        (layout("n1", **STATIC, node_rank=1), JOINS, 2),
        (layout("n2", slurm("n1,n2"), task(1, 2), **STATIC, node_rank=0), JOINS, 2),
        (layout("n2", slurm("n1,n2"), task(1, 2), nodes=(2, 2)), JOINS, 2),
        (layout("n1", listing("n1,n2"), has_address=True), Role.FOLLOWS, 1),
    ],
)
def test_the_table(found, role, launchers):
    assert (found.role, found.launchers) == (role, launchers)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (layout("n1", slurm("n1,n2")), "LIST lists 2 hosts, but only this one trains"),
        (layout("n1", slurm("n1,n2"), task(0, 2), standalone=True), "with --standalone each trains alone"),
        (layout("n1", listing("n1,n2"), nodes=(1, 1)), "with --nnodes 1 this one trains alone"),
        (layout("n1", listing("localhost,n2")), "starts with localhost"),
        (layout("n2", **STATIC, node_rank=0), "n1 is not an address of this machine"),
    ],
)
def test_what_may_be_a_mistake_is_said(found, words):
    assert words in found.warning


def test_one_of_several_machines_trains_alone_only_if_told_to():
    around = Surroundings(machine("n1"), unlisted_peers="no list")
    with pytest.raises(ValueError, match=r"no list\. If it is to train alone, give --standalone"):
        decide(LaunchFlags(), 1, around)
    assert decide(LaunchFlags(standalone=True), 1, around).role is Role.ALONE


@pytest.mark.parametrize(
    ("arguments", "flags", "words"),
    [
        (("n1", None, task(1, 2)), {}, "nothing tells them where to meet"),
        (("n2", listing("localhost,n2")), {}, "replace localhost by a name"),
        ((machine("ubuntu", "10.0.0.2", ubuntu="127.0.1.1"), listing("ubuntu,10.0.0.2")), {}, "replace ubuntu"),
        (("n1",), {"nodes": (2, 2)}, "add --rdzv-endpoint"),
        (("n1",), {**STATIC, "node_rank": 2}, "--node-rank 2 does not fit"),
        (("n1", listing("n1,n2")), {"port": "8000-8009"}, "cannot guess --port 8000-8009"),
        (("n1",), {**C10D, "port": 0}, "cannot guess --port 0"),
        (("n1", slurm("n1,n2")), {"nodes": (2, 2)}, "put srun before it"),
        (("n1", slurm("n1,n2"), task(0, 4)), {"nodes": (2, 2)}, "but SIZE says 4"),
        (
            ("n2", slurm("n1,n2"), task(1, 2)),
            {**C10D, "endpoint": Address("127.0.1.1", 1)},
            "127.0.1.1 is a loopback address, .* give the first one's name",
        ),
    ],
)
def test_what_cannot_be_known_is_refused(arguments, flags, words):
    with pytest.raises(ValueError, match=words):
        layout(*arguments, **flags)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (layout("n2", **STATIC, node_rank=1, master_port=8000), "--master-port 8000 .* takes 8100; .* with --port"),
        (layout("n2", **STATIC, node_rank=1, master_port=8000, port=9000), "^$"),
        (layout("n2", **C10D), "^$"),
        (layout("n2", nodes=(2, 2), master_addr="127.0.1.1", node_rank=1), "127.0.1.1 is loopback"),
        (layout(machine("n2", n1="127.0.1.1"), **STATIC, node_rank=1), "n1 is loopback here"),
        (layout("n2", slurm("n1,n2"), task(1, 2)), r"Each job has a port of its own, .* takes 2\d{4}; .* --port"),
    ],
)
def test_an_address_that_the_user_did_not_choose_or_mean_is_explained(found, words):
    assert re.search(words, found.why_there)


@given(st.lists(st.tuples(st.integers(1, 8), st.sampled_from(["n{}", "N{}", "10.0.0.{}"])), min_size=2), st.booleans())
def test_on_any_list_one_machine_hosts_and_all_agree(entries, is_debian):
    """However often, and in whichever way, a machine is listed. Debian resolves its own name to loopback."""
    order = list(dict.fromkeys(number for number, _ in entries))
    hosts = ",".join(form.format(number) for number, form in entries)
    found = []
    for number in order:
        try:
            found.append(
                layout(machine(f"n{number}", **{f"n{number}": "127.0.1.1"} if is_debian else {}), listing(hosts))
            )
        except ValueError as error:
            assert is_debian and "both mean this machine" in str(error)
            return
    assert [one.role for one in found] == ([HOSTS] + [JOINS] * (len(order) - 1) if order[1:] else [ALONE])
    assert {one.launchers for one in found} == {len(order)}
    assert not order[1:] or [one.place for one in found] == list(range(len(order)))


@given(st.lists(st.integers(1, 4), min_size=2, max_size=8), st.booleans())
def test_wherever_the_tasks_are_one_hosts_and_the_others_look_there(nodes, is_srun):
    hosts = sorted({f"n{node}" for node in nodes}) if is_srun else ["n1", "n2", "n3", "n4"]
    found = []
    for number, node in enumerate(nodes):
        known = {"node": (f"n{node}", nodes[:number].count(node))} if is_srun else {}
        found.append(layout(f"n{node}", slurm(",".join(hosts)), task(number, len(nodes), **known)))
    (host,) = [number for number, one in enumerate(found) if one.role is HOSTS]
    where = Address(f"n{nodes[host]}", found[host].tracker.port)
    assert found[host].known_as == where.host
    assert all(where in (one.tracker, *one.guesses) for one in found if one.role is JOINS)


@pytest.mark.parametrize("flags", [C10D, {**STATIC, "node_rank": 0}, {"world_size": 2}])
def test_a_batch_shell_that_waits_for_other_nodes_is_told_that_srun_is_missing(flags):
    def warning(source, nodes, task=None):
        return decide(LaunchFlags.parse(flags), 1, Surroundings(machine("n1"), task, slurm(nodes), source)).warning

    assert re.search("batch shell.* srun is probably missing", warning("SLURM_JOB_NODELIST", "n1,n2"))
    assert not warning("SLURM_STEP_NODELIST", "n1,n2", task(0, 2))
    assert not warning("SLURM_JOB_NODELIST", "n1,n2", task(0, 2))  # Under mpirun.
    assert not warning("SLURM_JOB_NODELIST", "n1")


@pytest.mark.parametrize("receipt", ["pipx_metadata.json", "uv-receipt.toml", "pyvenv.cfg"])
def test_a_launcher_that_is_installed_as_a_tool_runs_the_python_on_the_path(tmp_path, monkeypatch, receipt):
    (tmp_path / receipt).touch()
    (tmp_path / "python").touch(0o755)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert spec._python() == (sys.executable if receipt == "pyvenv.cfg" else str(tmp_path / "python"))
