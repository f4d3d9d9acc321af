"""The pre-flight check's rules: whom it names, how long it holds a group, and what `strict` does."""

import random

import pytest

from support.checked_job import CheckedJob, address_of, facts
from tracker.core.checks import network
from tracker.core.model.events import Dropped
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.preflight_pb2 import Checked, Dialled, Endpoint, Fact, Facts, Listening
from worker._watch.state import Sign

LOST_PEER = pb.Exit(cause="Connection closed by peer", status=1, consequence=pb.CONSEQUENCE_LOST_PEER)
OWN_ERROR = pb.Exit(cause="KeyError: 'x'", status=1, kind=pb.KIND_EXCEPTION, consequence=pb.CONSEQUENCE_NONE)


def failing(is_bad, outcome=Dialled.NO_ANSWER):
    return lambda source, target, endpoint: outcome if is_bad(source, target) else Dialled.REACHED


def started(size, outcome=None, facts=None, hosts=None, **rules):
    job = CheckedJob(size, **rules)
    job.outcome, job.facts = outcome or job.outcome, facts or job.facts
    return job.join(*range(hosts or size)).run(20)


def odd_script(*odd):
    return lambda host: facts(train="odd" if host in odd else "same")


def culprits(job):
    return [warning.host for warning in job.job.life.warnings.latest]


# ---- The network ----


@pytest.mark.parametrize("size", [2, 8, 13, 200])
def test_healthy_hosts_start_at_once_and_without_a_word(size):
    job = started(size)
    assert (job.warnings, len(job.hosts)) == ([], size)
    assert job.formed_at < 0.01
    assert {(target, source) for source, target in job.dialled} == set(job.dialled)
    assert len(job.dialled) == (size * (size - 1) if size <= network.ALL_PAIRS_UP_TO else 4 * size)


def test_launchers_on_one_machine_are_never_asked():
    job = CheckedJob(3).join(0, 1, 2, machine_id="one")
    assert (job.asked, job.formed_at) == ([], 0)


def test_off_asks_nobody():
    assert started(3, preflight="off").asked == []


@pytest.mark.parametrize(
    ("size", "is_bad", "outcome", "words"),
    [
        (
            8,
            lambda source, target: target == 3,
            Dialled.NO_ANSWER,
            "n3 cannot be reached from n0, n1, n2, n4 and 3 more at 10.0.0.3 port 40000 (on eth0, "
            "which gloo would use): there is no answer. A firewall on n3 is probably in the way; "
            "admit all TCP ports between the job's hosts",
        ),
        (8, lambda source, target: source == 3, Dialled.REFUSED, "n3 can be reached, but can reach no other host. "),
        (8, lambda *ends: 3 in ends, Dialled.LARGE_LOST, "n3 can neither reach other hosts nor be reached. "),
        (3, lambda *ends: 2 in ends, Dialled.NO_ROUTE, "n2 can neither reach other hosts nor be reached. "),
        (8, lambda *ends: set(ends) == {2, 6}, Dialled.NO_ANSWER, "n2 and n6 cannot reach each other. "),
        (8, lambda source, target: target in (1, 5), Dialled.NO_ANSWER, "n1, n5 cannot be reached. "),
        (8, lambda *ends: True, Dialled.NO_ANSWER, "none of n0, n1, n2, n3 and 4 more can reach another. "),
        (8, lambda source, target: source // 4 != target // 4, Dialled.NO_ROUTE, "32 links fail, and no one host"),
        (2, lambda source, target: target == 1, Dialled.NO_ANSWER, "n0 cannot reach n1 at 10.0.0.1 port 40000 "),
    ],
    ids=["inbound", "outbound", "large", "of three", "pair", "two alike", "all", "two racks", "of two"],
)
def test_a_fault_is_told_once_and_the_job_starts_within_two_seconds(size, is_bad, outcome, words):
    job = started(size, failing(is_bad, outcome))
    (warning,) = job.warnings
    assert warning.startswith(words)
    assert job.formed_at <= 2


@pytest.mark.parametrize("seed", range(30))
def test_one_bad_host_is_singled_out_and_none_of_its_partners(seed):
    chance = random.Random(seed)
    bad, ends = chance.randrange(size := chance.randint(3, 60)), chance.choice([(0,), (1,), (0, 1)])
    job = started(size, failing(lambda *link: any(link[end] == bad for end in ends)))
    assert culprits(job) == [f"n{bad}"]


@pytest.mark.parametrize("seed", range(30))
def test_a_good_host_between_bad_neighbours_is_never_named(seed):
    chance = random.Random(seed)
    good = chance.randrange(size := chance.randint(13, 60))
    bad = {(good + step) % size for step in (1, -1, size // 3, -(size // 3))}
    job = started(size, failing(lambda *link: not bad.isdisjoint(link)), preflight="strict", min_workers=2)
    assert set(job.job.lobby.excluded) == {f"n{host}" for host in bad}


def test_a_call_that_is_lost_once_is_no_fault():
    lost = iter([Dialled.NO_ANSWER])
    assert started(4, lambda *dial: next(lost, Dialled.REACHED)).warnings == []


def test_a_firewall_that_admits_only_the_trackers_port_is_one_finding_with_both_ports():
    (warning,) = started(2, failing(lambda *link: True)).warnings
    assert all(words in warning for words in ("n0 and n1", "port 40000", "MASTER_PORT 29500", "firewall"))


def test_a_closed_master_port_blames_no_host():
    job = started(4, lambda *dial: Dialled.NO_ANSWER if dial[2].use == Endpoint.MASTER else Dialled.REACHED)
    assert (
        "n0 cannot be reached from n1, n2, n3 at 10.0.0.0 port 29500 (MASTER_ADDR and MASTER_PORT)" in job.warnings[0]
    )
    assert culprits(job) == [""]


@pytest.mark.parametrize(("use", "variable"), [(Endpoint.GLOO, "GLOO"), (Endpoint.NCCL, "NCCL")])
def test_a_bridge_with_one_address_everywhere_gets_the_line_to_export(use, variable):
    job = CheckedJob(3)
    job.endpoints = lambda host: [
        Endpoint(use=use, address="172.17.0.1", port=1, interface="docker0"),
        Endpoint(use=Endpoint.ROUTE, address=address_of(host), port=2, interface="eth0"),
    ]
    job.outcome = lambda source, target, endpoint: Dialled.OWN_ADDRESS if endpoint.port == 1 else Dialled.REACHED
    (warning,) = job.join(0, 1, 2).run().warnings
    assert warning.endswith(f"export {variable}_SOCKET_IFNAME=eth0")


def test_a_host_on_which_gloo_would_use_the_other_family_is_named_although_it_is_reached():
    job = CheckedJob(3)
    job.endpoints = lambda host: [Endpoint(use=Endpoint.GLOO, address=address_of(host) if host else "fd00::1", port=1)]
    (warning,) = job.join(0, 1, 2).run().warnings
    assert warning.startswith("gloo would use IPv6 (fd00::1) on n0, but IPv4 (such as 10.0.0.1) on n1, n2")
    assert culprits(job) == ["n0"]


@pytest.mark.parametrize("mode", ["warn", "strict"])
def test_a_frozen_launcher_is_not_known_and_holds_nothing_up(mode):
    job = CheckedJob(4, preflight=mode)
    job.outcome = failing(lambda source, target: target == 2)
    job.frozen = {2}
    assert (job.join(0, 1, 2, 3).run().warnings, len(job.hosts)) == ([], 4)
    assert job.formed_at <= (2 if mode == "warn" else 3.1)


def test_a_launcher_that_dies_during_the_check_is_no_fault_of_the_network():
    job = CheckedJob(4)
    job.outcome = failing(lambda source, target: target == 2)
    job.join(0, 1, 2, 3).run(0.6).handle(Dropped(job.id_of(2)))
    assert (job.run().warnings, job.hosts) == ([], [])


def test_a_group_that_forms_long_after_one_fell_apart_is_checked_in_full():
    job = CheckedJob(3)
    job.outcome = failing(lambda source, target: target == 1)
    job.join(0, 1, 2).run(0.2).handle(Dropped(job.id_of(2)))
    began = job.run(60).now
    assert 1 < job.join(2, previous="").run().formed_at - began <= 2


def test_warn_makes_nobody_time_out():
    job = CheckedJob(2)
    job.frozen = {0, 1}
    assert job.join(0, 1, timeout=0.5).run().hosts == ["n0", "n1"]


def test_warn_checks_again_only_new_hosts():
    job = started(4, max_restarts=2)
    job.dialled.clear()
    job.say(1, exit=OWN_ERROR)
    assert (job.run(2).join(0, 1, 2, 3).run().job.life.generation, len(job.hosts), job.dialled) == (1, 4, [])
    job.say(1, exit=OWN_ERROR)
    assert job.run(2).join(0, 2, 3, 4).run().hosts
    assert sorted(job.dialled) == [(0, 4), (2, 4), (3, 4), (4, 0), (4, 2), (4, 3)]


@pytest.mark.parametrize(
    "checked",
    [
        b"\xff",
        Checked(listening=Listening(endpoints=[Endpoint(address="a.name")])).SerializeToString(),
        Checked(listening=Listening(endpoints=[Endpoint(address="10.0.0.1", port=70000)])).SerializeToString(),
        Checked(listening=Listening(endpoints=[Endpoint()] * 100)).SerializeToString(),
    ],
    ids=["malformed", "name", "port", "many"],
)
def test_a_bad_answer_is_refused(checked):
    with pytest.raises(ProtocolError):
        CheckedJob(2).join(0, 1).say(0, checked=checked)


# ---- strict ----


@pytest.mark.parametrize(
    "fault",
    [{"outcome": failing(lambda source, target: target == 1)}, {"facts": odd_script(1)}],
    ids=["link", "script"],
)
def test_strict_takes_a_spare_for_the_bad_host(fault):
    job = started(4, hosts=5, preflight="strict", spares=1, **fault)
    assert (job.hosts, list(job.job.lobby.excluded), job.job.life.generation) == (["n0", "n2", "n3", "n4"], ["n1"], 0)


def test_strict_waits_a_last_call_for_a_spare_and_checks_it_too():
    job = CheckedJob(3, preflight="strict", spares=2)
    job.facts = odd_script(1, 3)
    assert job.join(0, 1, 2).run(5).join(3).run(5).join(4).run().hosts == ["n0", "n2", "n4"]


def test_strict_says_that_it_waits_for_a_spare_and_waits_only_if_one_could_help():
    job = CheckedJob(3, preflight="strict", spares=1, last_call=30)
    job.facts = odd_script(1)
    assert job.join(0, 1, 2).run(5).warnings[1:] == [
        "--preflight strict waits up to 30 s for a spare to take the place of n1"
    ]
    job = CheckedJob(3, preflight="strict", spares=1, last_call=30)
    job.outcome = failing(lambda *ends: True)
    assert "none of n0, n1, n2" in job.join(0, 1, 2).run(5).job.ending.stopped


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"outcome": failing(lambda source, target: target == 1)}, "ubuntu (10.0.0.1) cannot be reached from"),
        ({"facts": odd_script(1)}, "ubuntu (10.0.0.1) differs from ubuntu (10.0.0.0), ubuntu (10.0.0.2)"),
    ],
    ids=["link", "script"],
)
def test_hosts_of_one_name_go_by_their_addresses_and_none_is_left_out_for_another(fault, words):
    job = CheckedJob(3, preflight="strict", spares=1)
    vars(job).update(fault)
    job.join(0, 1, 2, machine="ubuntu").join(3).run()
    assert words in job.job.ending.stopped
    assert not job.job.lobby.excluded


def test_strict_does_without_one_end_of_a_cut_pair():
    job = started(4, failing(lambda *ends: set(ends) == {0, 2}), hosts=5, preflight="strict", spares=1)
    assert job.hosts == ["n0", "n1", "n3", "n4"]


@pytest.mark.parametrize(("size", "spares"), [(2, 0), (4, 0), (4, 1)])
def test_strict_ends_the_job_before_any_rank_starts_if_it_cannot_do_without_the_host(size, spares):
    job = started(size, facts=odd_script(1), preflight="strict", spares=spares)
    assert job.formed_at is None
    assert "n1 differs from n0" in job.job.ending.stopped


@pytest.mark.parametrize("kind", [Fact.DRIVER, Fact.GPU])
def test_other_gpus_are_told_and_never_fail_strict(kind):
    job = started(3, facts=lambda host: Facts(facts=[Fact(kind=kind, value=str(host // 2))]), preflight="strict")
    assert (len(job.warnings), len(job.hosts)) == (1, 3)


# ---- Mismatches ----


def test_the_odd_host_is_named_with_each_difference():
    def of(host):
        own = facts(train=str(host == 0), model="" if host == 0 else "there")
        own.facts.add(kind=Fact.PACKAGE, name="numpy", value="2.1" if host else "1.26")
        return own

    assert started(3, facts=of).warnings == [
        "n0 differs from n1, n2: model.py is missing; train.py has other contents; numpy is 1.26, not 2.1"
    ]


@pytest.mark.parametrize(
    "of",
    [
        lambda host: facts(program=f"program{host % 2}.py", model=str(host % 2)),
        lambda host: facts(role=f"role{host % 2}", train=str(host % 2)),
        lambda host: facts(**{f"n{host}": "own"}),
        lambda host: Facts(facts=[Fact(kind=Fact.DATA, name="shard.txt", value=str(host))]),
        lambda host: Facts(facts=[Fact(kind=Fact.ARGUMENT, name="--part", value=str(host))]),
    ],
    ids=["program", "role", "own file", "shard", "index"],
)
@pytest.mark.parametrize("size", [2, 5])
def test_what_should_differ_raises_no_alarm(of, size):
    assert started(size, facts=of).warnings == []


@pytest.mark.parametrize(
    ("values", "is_told"), [(("32", "64"), True), (("0.1", "1"), True), (("0", "5000"), False), (("8", "7"), False)]
)
def test_two_hosts_numbers_are_a_difference_unless_they_look_like_places(values, is_told):
    job = started(2, facts=lambda host: Facts(facts=[Fact(kind=Fact.ARGUMENT, name="--size", value=values[host])]))
    assert job.warnings == [f"n1 differs from n0: --size is {values[1]}, not {values[0]}"] * is_told


def test_a_failure_brings_out_a_difference_on_which_some_hosts_have_yet_to_speak():
    job = started(3)
    for host in range(2):
        job.say(host, checked=Checked(loaded=facts(model=str(host))).SerializeToString())
    job.say(1, exit=OWN_ERROR)
    assert job.run(3).warnings == ["n1 differs from n0: model.py has other contents"]


def test_what_the_ranks_load_is_told_then_and_nothing_twice():
    job = started(3, facts=odd_script(2))
    for host in range(3):
        loaded = facts(train="odd" if host == 2 else "same", model=str(host == 1))
        job.say(host, checked=Checked(loaded=loaded).SerializeToString())
    assert job.run(20).warnings == [
        "n2 differs from n0, n1: train.py has other contents",
        "n1 differs from n0, n2: model.py has other contents",
    ]


def test_a_host_that_never_loads_a_module_only_delays_the_comparison():
    job = started(3)
    for host in range(2):
        job.say(host, checked=Checked(loaded=facts(model=str(host))).SerializeToString())
    assert (job.run(1).warnings, job.run(10).warnings) == ([], ["n1 differs from n0: model.py has other contents"])


# ---- Checking again ----


def failure_after(job, outcome, report=LOST_PEER):
    job.outcome = outcome
    job.say(0, exit=report)
    return job.run(20).job.life.failure


def test_a_lost_peer_is_the_fault_of_the_host_that_a_fresh_check_singles_out():
    job = started(4, max_restarts=1)
    failure = failure_after(job, failing(lambda *ends: 2 in ends))
    assert (failure.kind, failure.rank, failure.host, failure.no_culprit) == (pb.KIND_NETWORK, 2, "n2", False)
    assert failure.cause.startswith("n2 can neither") and failure.cause.endswith(LOST_PEER.cause)
    assert job.job.life.history.streak.host == "n2"


def test_a_cut_pair_counts_against_neither_host():
    job = started(4, max_restarts=1)
    failure = failure_after(job, failing(lambda *ends: set(ends) == {0, 2}))
    assert (failure.kind, failure.no_culprit, job.job.life.history.streak.host) == (pb.KIND_NETWORK, True, "")


def test_a_healthy_network_leaves_the_verdict_alone():
    assert failure_after(started(4), failing(lambda *ends: False)).cause == LOST_PEER.cause


def test_a_ranks_own_error_is_never_put_down_to_the_network():
    job = started(4)
    job.dialled.clear()
    assert (failure_after(job, failing(lambda *ends: 2 in ends), OWN_ERROR).kind, job.dialled) == (
        pb.KIND_EXCEPTION,
        [],
    )


def all_wait(job, collectives):
    wait = pb.Wait(op="all_reduce", group="0", number=collectives, age=100)
    ages = {sign.value: 100 for sign in Sign}
    activity = pb.Activity(wait=wait, ages=ages, counts={"0": collectives}, is_readable=True, pid=1)
    for host in range(len(job.hosts)):
        job.say(host, seen=pb.Seen(seats=[activity]))
    job.activity = activity


def test_a_stall_with_nobody_missing_names_the_link():
    job = started(4)
    job.outcome = failing(lambda *ends: set(ends) == {1, 2})
    all_wait(job, 50)
    assert [warning[:33] for warning in job.run(100).warnings] == ["n1 and n2 cannot reach each other"]
    assert "A fresh check finds that n1 and n2" in job.job.group.watch.stall.why


@pytest.mark.parametrize(("collectives", "kind"), [(1, pb.KIND_NETWORK), (50, pb.KIND_HANG)])
def test_a_fault_that_the_job_has_trained_with_explains_no_hang(collectives, kind):
    job = started(4, failing(lambda source, target: target == 2), hang_timeout=5)
    all_wait(job, collectives)
    assert job.run(100).job.life.failure.kind == kind
