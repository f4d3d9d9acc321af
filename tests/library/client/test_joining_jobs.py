import socket
import stat
import time

import pytest

import worker
from support.lab import HELLO, HOST, IDLE, PATIENCE, PROMPTLY, eventually, form, free_port, in_threads, together
from support.raw import Raw
from tracker import Tracker
from tracker.server.members_api import MembersApi
from tracker_proto.v1 import tracker_pb2 as pb
from worker import bootstrap, log_tracker
from worker._client import session
from worker._common import console


def joined(tracker):
    return pb.JobStatus.FromString(Raw(tracker).call("Status")[-1]).progress.joined


def refusal(**arguments):
    with pytest.raises(worker.Rejected) as caught:
        in_threads(1, lambda _: bootstrap(**arguments))[0].result(PATIENCE)
    return caught.value


def test_four_processes_form_a_group_and_their_lines_are_relayed(lab):
    tracker = lab.serve(4)
    assert (lab.published.state, stat.S_IMODE(lab.address_file.stat().st_mode)) == ("listening", 0o600)
    for one in lab.workers(4):
        assert all("waiting for the group" in line for line in one.ends().err.splitlines())
    assert sorted(tracker.ends().messages) == [(rank, f"ack:{rank}") for rank in range(4)]
    assert f"[rank 2 {HOST}] ack:2" in tracker.out
    assert lab.published.state == "finished"
    assert lab.published.token not in tracker.err


def test_the_embedded_tracker_as_its_docstring_shows():
    records = []
    with Tracker(n_workers=2, host="127.0.0.1", on_log=records.append) as tracker:
        assert not tracker.ready
        done = tracker.run()
        tracker.wait_until_ready()
        assert tracker.ready

        def work(index):
            with bootstrap(**tracker.worker_args()) as group:
                assert bootstrap() is group
                log_tracker(group.rank)

        assert [future.result(PATIENCE) for future in in_threads(2, work)] == [None, None]
        assert done.result(PATIENCE) is None
    assert sorted((record.rank, record.message) for record in records) == [(0, "0"), (1, "1")]


def test_a_launchers_child_does_not_load_the_sampler(lab):
    code = "with bootstrap() as group: group.barrier(); print('loaded', 'worker._probe.sampler' in sys.modules)"
    assert "loaded False" in lab.run(1, code).ends().out


def test_a_group_knows_its_shape(embed):
    machines = ["b", "a", "b"]
    tracker = embed(3, job="j", sort_by="rack,host")
    groups = form(
        tracker, 3, lambda n: {"advertise": machines[n], "peer_port": 70 + n, "labels": {"rack": f"r{8 + n}"}}
    )
    assert [(g.rank, g.local_rank, g.local_world_size, g.node_rank) for g in groups] == [
        (0, 0, 2, 0),
        (1, 0, 1, 1),
        (2, 1, 2, 0),
    ]
    assert groups[2].peers == [worker.Peer(n, machines[n], 70 + n, None, {"rack": f"r{8 + n}"}) for n in range(3)]
    assert {(g.world_size, g.generation, g.job, g.leader) for g in groups} == {(3, 0, "j", ("b", groups[0].leader[1]))}
    socket.create_server(("", groups[0].leader[1])).close()


def test_one_worker_too_many_is_refused_while_running_and_after_the_end(lab):
    tracker = lab.serve(4)
    workers = lab.workers(5, IDLE)
    extra = eventually(lambda: [one for one in workers if not one.running])[0]
    assert "Rejected (full)" in extra.err
    lab.touch()
    assert sorted(one.wait() for one in workers) == [0, 0, 0, 0, 1]
    assert "(full)" in tracker.ends().err
    assert refusal(address_file=lab.address_file).reason == "finished"


def test_a_lingering_tracker_refuses_as_finished_until_it_is_stopped(lab):
    tracker = lab.serve(1, "--linger", "forever")
    lab.worker().ends()
    assert refusal(address=f"127.0.0.1:{lab.port}").reason == "finished"
    assert lab.json("status", "--address-file", lab.address_file)["phase"] == "finished"
    lab.ask("stop").ends()
    tracker.ends()


def test_the_file_of_an_ended_job_is_read_again_for_a_new_tracker(lab):
    lab.serve(1)
    lab.worker().ends()
    eventually(lambda: lab.published.state == "finished")
    early = lab.worker(PROMPTLY + HELLO, env={"TRACKER_CONNECT_TIMEOUT": 60})
    early.expect("waiting for the tracker")
    assert lab.serve(1).ends().messages == [(0, "ack:0")]


def test_worker_args_of_a_tracker_that_has_gone_do_not_wait(embed):
    tracker = embed(1)
    arguments = tracker.worker_args()
    tracker.stop()
    with pytest.raises(
        worker.TrackerUnreachable, match=f"^Failed to connect to {arguments['address']}: Connection refused"
    ):
        bootstrap(**arguments, connect_timeout=0)


def test_a_closed_port_is_waited_for_aloud(monkeypatch, capsys):
    monkeypatch.setattr(session, "_FIRST_REPORT", 0.1)
    monkeypatch.setenv("TRACKER_ADDRESS", f"127.0.0.1:{free_port()}")
    with pytest.raises(
        worker.TrackerUnreachable, match=r"Connection refused.*from TRACKER_ADDRESS.*TRACKER_CONNECT_TIMEOUT"
    ):
        bootstrap(connect_timeout=1.5)
    assert "waiting for the tracker" in capsys.readouterr().err


def test_workers_may_start_first(lab):
    workers = lab.workers(2, PROMPTLY + HELLO)
    workers[0].expect("waiting for the tracker.*No such file")
    assert len(lab.serve(2).ends().messages) == 2


def test_a_stream_that_ends_before_its_welcome_is_no_contact(embed, monkeypatch):
    async def hang_up(self, runtime, call):
        await call.read()

    monkeypatch.setattr(MembersApi, "session", hang_up)
    with pytest.raises(worker.TrackerUnreachable, match="the tracker is closing"):
        bootstrap(**embed(1).worker_args())


@pytest.mark.parametrize(
    ("wish", "reason", "words"),
    [
        ({"rank": 0}, "duplicate", "asks for rank 0, which task first"),
        ({"task_id": "first"}, "duplicate", "same id as task first"),
        ({"rank": 2}, "bad_rank", "outside 0 to 1"),
        ({"world_size": 8}, "size_mismatch", "world of 8, but the tracker's is 2"),
        ({"job": "other"}, "wrong_job", "serves job 'ours', not 'other'"),
        ({"token": "wrong"}, "unauthenticated", "TRACKER_TOKEN"),
    ],
)
def test_a_refusal_is_logged_and_harms_nobody(embed, capfd, wish, reason, words):
    tracker = embed(2, job="ours")
    first = in_threads(1, lambda _: bootstrap(**tracker.worker_args(), task_id="first", rank=0))[0]
    eventually(lambda: joined(tracker))
    error = refusal(**{**tracker.worker_args(), **wish})
    assert error.reason == reason
    assert words in str(error)
    together([*form(tracker, 1), first.result(PATIENCE)], worker.Group.close)
    tracker.done.result(PATIENCE)
    console.drain()
    assert capfd.readouterr().err.count(f"({reason})") == 1


def test_the_timeout_names_the_absent_to_everyone(lab):
    tracker = lab.serve(3, "--timeout", 2.5)
    waiting = in_threads(2, lambda n: bootstrap(address_file=lab.address_file, task_id=2 * n))
    assert [future.exception(PATIENCE).missing for future in waiting] == [["1"], ["1"]]
    assert "waiting for the group (2 s): 2 of 3 joined; missing task 1" in tracker.ends(1).err
    assert "did not form within 2.5 s" in tracker.err


def test_a_worker_that_times_out_frees_its_seat(embed):
    tracker = embed(2, hosts="here,there")
    with pytest.raises(worker.JoinTimeout) as caught:
        bootstrap(**tracker.worker_args(), advertise="here", timeout=1)
    assert caught.value.missing == ["there"]
    assert sorted(group.rank for group in form(tracker, 2)) == [0, 1]


def test_two_hundred_waiting_workers_hold_up_no_other_call(embed):
    tracker = embed(201)
    waiting = in_threads(200, lambda n: bootstrap(**tracker.worker_args(), task_id=n, labels={"pad": "x" * 200}))
    eventually(lambda: joined(tracker) == 200)
    assert Raw(tracker).call("Tail") == []
    last = bootstrap(**tracker.worker_args(), task_id=200)
    assert not last._roster  # Too large to come with the assignment.
    assert [peer.task_id for peer in last.peers] == [str(n) for n in range(201)]
    together([*(future.result(PATIENCE) for future in waiting), last], worker.Group.close)
    tracker.done.result(PATIENCE)


def test_a_registration_outlasts_many_keepalive_intervals(embed, monkeypatch):
    monkeypatch.setenv("TRACKER_HEARTBEAT_TIMEOUT", "1.2")
    tracker = embed(2)
    first = in_threads(1, lambda _: bootstrap(**tracker.worker_args()))[0]
    time.sleep(3)
    form(tracker, 1)
    assert first.result(PATIENCE)._link.session.join.attempt == 1


def test_stray_and_silent_connections_take_no_seat(embed):
    tracker = embed(1)
    with (
        socket.create_connection(("127.0.0.1", tracker.port)),
        socket.create_connection(("127.0.0.1", tracker.port)) as stray,
    ):
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        silent = Raw(tracker).open()
        bootstrap(**tracker.worker_args()).close()
        assert tracker.done.result(PATIENCE) is None
        silent.channel.close()


def test_the_tracker_waits_for_the_last_to_finish(lab, embed):
    tracker = embed(2, address_file=lab.address_file)
    code = "with bootstrap() as group:\n    if group.rank: until('go'); log_tracker('late')"
    lab.workers(2, code)[0].ends()
    assert [one["state"] for one in lab.status()["workers"]] == ["finished", "running"]
    lab.touch()
    tracker.done.result(PATIENCE)
    assert [(record.rank, record.message) for record in tracker.records] == [(1, "late")]


def test_only_a_processs_first_worker_takes_the_task_id(embed, monkeypatch):
    monkeypatch.setenv("TRACKER_TASK_ID", "5")
    assert [peer.task_id for peer in form(embed(2), 2)[0].peers] == ["5", None]


def test_a_dead_proxy_diverts_nothing(lab, embed):
    dead = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], f"http://127.0.0.1:{free_port()}")
    tracker = embed(1, address_file=lab.address_file)
    lab.worker(env={**dead, "no_proxy": None}).ends()
    assert tracker.done.result(PATIENCE) is None


def test_only_the_outermost_block_leaves(embed):
    with bootstrap(**embed(1).worker_args()) as group:
        with bootstrap():
            group.barrier(1)
        assert group.allgather("still here") == ["still here"]


@pytest.mark.parametrize("wrong", [{"rank": "0"}, {"address": ("host", 1)}, {"labels": "a=b"}, {"job": 5}])
def test_an_argument_of_the_wrong_type_is_named(wrong):
    with pytest.raises(TypeError, match=f"'s {next(iter(wrong))} must be"):
        bootstrap(**wrong)
