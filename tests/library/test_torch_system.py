import importlib.util
import re
import sys

import pytest

from support.lab import HOST, ROOT, eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
EXAMPLE = ROOT / "examples/train_torch.py"
DIES_ONCE = f"""
import builtins, runpy
def print_or_die(text, *rest, plain=print):
    plain(text, *rest, flush=True)
    if text.startswith("epoch 2") and os.environ["RANK"] == "1" and not os.path.exists("died"):
        open("died", "w"); os.kill(os.getpid(), 9)
runpy.run_path("{EXAMPLE}", {{"print": print_or_die}})
"""


@pytest.fixture(autouse=True)
def gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def weights(lab, *processes):
    found = [digest for one in processes for digest in re.findall(r"weights (\w+)", one.ends().out)]
    (lab.folder / "checkpoint.pt").unlink()
    return found


def torchrun(lab, *words, host="127.0.0.1", **options):
    return lab.start("torchrun", "--rdzv-backend=tracker", f"--rdzv-endpoint={host}:{lab.port}", *words, **options)


def by_every_route(lab, hosts, tracker_host):
    """Two ranks, one on each of `hosts`."""

    def serve():
        return lab.serve(2, host=tracker_host, prefix=hosts[0])

    tracker, file = serve(), lab.address_file
    launchers = [lab.tracker("run", "--address-file", file, sys.executable, EXAMPLE, prefix=host) for host in hosts]
    found = weights(lab, tracker, *launchers)
    serve()
    variables = {"TRACKER_ADDRESS_FILE": file}
    found += weights(
        lab, *[lab.start(sys.executable, EXAMPLE, "tracker://", env=variables, prefix=host) for host in hosts]
    )
    tracker = serve()
    return found + weights(
        lab, *[torchrun(lab, "--nnodes=2", EXAMPLE, host=tracker_host, prefix=host) for host in hosts], tracker
    )


def test_every_rank_has_the_same_weights_by_all_three_routes(lab):
    found = by_every_route(lab, [(), ()], "127.0.0.1")
    assert found == found[:1] * 6


def test_and_across_two_hosts(lab, network, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    found = by_every_route(lab, [network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")], "10.77.0.1")
    assert found == found[:1] * 6


def test_a_killed_rank_is_named_and_the_job_finishes_from_its_checkpoint(lab):
    job = lab.run(2, DIES_ONCE, "--max-restarts", 1)
    assert weights(lab, job) == weights(lab, lab.tracker("run", "-n", 2, sys.executable, EXAMPLE))
    assert f"First failure: rank 1 on {HOST}: killed by SIGKILL" in job.err
    assert [text.split()[1] for rank, text in job.messages if rank == 1 and text.startswith("epoch")] == list("012345")


def test_torchrun_restarts_through_the_tracker(lab):
    tracker = lab.serve(2, "--max-restarts", 1)
    agents = [torchrun(lab, "--nnodes=2", "--max-restarts=1", lab.script(DIES_ONCE)) for _ in range(2)]
    first, second = weights(lab, *agents, tracker)
    assert (first, "as generation 1" in tracker.err) == (second, True)


def test_an_elastic_torchrun_goes_on_without_a_dead_node(lab):
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 12, "--max-restarts", 1)
    script = lab.script(
        "print('world', os.environ['WORLD_SIZE'], flush=True)\nif os.environ['WORLD_SIZE'] == '2': until('go')"
    )
    survivor, doomed = (torchrun(lab, "--nnodes=1:2", "--max-restarts=1", script) for _ in range(2))
    try:
        survivor.expect("world 2")
        doomed.kill()
        assert survivor.ends().out == "world 2\nworld 1\n"
    finally:
        lab.touch()
    tracker.ends()


def test_an_elastic_torchrun_grows_without_spending_a_restart(lab):
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 1, "--grow")
    script = lab.script(
        "print('world', os.environ['WORLD_SIZE'], flush=True)\nif os.environ['WORLD_SIZE'] == '1': until('go')"
    )
    first = torchrun(lab, "--nnodes=1:2", script)
    first.expect("world 1")
    assert torchrun(lab, "--nnodes=1:2", script).ends().out == "world 2\n"
    assert (first.ends().out, tracker.wait()) == ("world 1\nworld 2\n", 0)


def test_flags_that_disagree_with_the_trackers_are_named(lab):
    tracker, script = lab.serve(1), lab.script("sys.exit(3)")
    assert "start the tracker with -n 4 --min-workers 2" in torchrun(lab, "--nnodes=2:4", script).ends(1).err
    said = torchrun(lab, "--max-restarts=2", script).ends(1).err
    assert "torchrun has --max-restarts=2, the tracker 0" in said
    assert "The tracker has no restarts left" in said
    tracker.ends(1)
    tracker = lab.serve(1)
    torchrun(lab, script).ends(1)
    tracker.ends(1).expect(r"First failure: .*torchrun's rank 0 \(pid \d+\): exit status 3")


def test_the_store_is_a_full_torch_store(lab):
    code = """
        import datetime, gc, torch, torch.distributed as dist, worker.torch
        store = dist.PrefixStore(os.environ["RANK"], worker.torch.Store())
        store.set("a", "1"); store.append("a", "2"); store.multi_set(["b"], ["3"])
        assert store.multi_get(["a", "b"]) == [b"12", b"3"] and store.add("b", 2) == 5
        assert store.compare_set("c", "", "x") == b"x" and store.check(["a", "c"]) and store.num_keys() >= 3
        assert store.delete_key("c") and not store.check(["c"])
        try: store.wait(["c"], datetime.timedelta(seconds=0.1)); sys.exit("no timeout")
        except dist.DistStoreError: pass
        for again in range(2):
            dist.init_process_group("gloo", init_method="tracker://")
            gc.collect()
            dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
            print("total", total.item())
            dist.destroy_process_group()
        """
    assert lab.run(2, code).ends().out.count("total 2.0") == 4


def test_the_store_answers_as_tcpstore_does(lab):
    code = """
        import datetime, threading, torch.distributed as dist, worker.torch
        def story(store):
            brief = datetime.timedelta(seconds=0.2)
            clone = store.clone(); clone.set_timeout(brief)
            for call in [
                lambda: store.compare_set("absent", "old", "new"), lambda: store.check(["absent"]),
                lambda: store.compare_set("c", "", "x"), lambda: store.compare_set("c", "y", "z"),
                lambda: [store.append("a", "1") for _ in range(2)], lambda: store.get("a"),
                lambda: [dist.PrefixStore("p", store).append("a", "1") for _ in range(2)], lambda: store.get("p/a"),
                lambda: store.set(b"bytes", b"\\0"), lambda: store.multi_get([b"bytes", "c"]),
                lambda: store.add(b"n", 2),
                lambda: (store.timeout != brief, clone.timeout), lambda: clone.get("never"), store.has_extended_api,
                lambda: [store.queue_push("q", value) for value in "aab"], lambda: store.queue_len("q"),
                lambda: store.check(["q"]), lambda: [store.queue_pop("q") for _ in range(3)],
                lambda: store.check(["q"]),
                lambda: store.queue_pop("q", block=False), lambda: clone.queue_pop("q"),
                lambda: threading.Timer(0.2, store.clone().queue_push, ["late", "x"]).start(),
                lambda: store.queue_pop("late"),
                lambda: sorted(store.list_keys()), store.num_keys, lambda: store.delete_key(b"a"),
            ]:
                try: yield call()
                except Exception as error: yield type(error).__name__
        theirs = list(story(dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)))
        ours = list(story(worker.torch.Store()))
        assert len(ours) > 20 and ours == theirs, [pair for pair in zip(ours, theirs) if pair[0] != pair[1]]
        """
    lab.run(1, code).ends()


def test_torchruns_backend_treats_spares_closing_and_the_last_call_as_c10d_does(lab):
    slurm = {"SLURM_JOB_ID": 77}
    tracker = lab.serve(2, "--min-workers", 1, "--last-call", 600, "--spares", 1, env=slurm)
    flags = "--nnodes=1:2", "--rdzv-id=mine", "--rdzv-conf=last_call_timeout=1", lab.script("until('go')")
    node = torchrun(lab, *flags, env=slurm)
    tracker.expect("a group of 1 formed")
    spare = torchrun(lab, *flags, env=slurm)
    eventually(lambda: len(lab.status()["workers"]) == 2)
    code = f"""
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry
        asked = RendezvousParameters("tracker", "127.0.0.1:{lab.port}", "none", 1, 2)
        one, other = (registry.get_rendezvous_handler(asked) for _ in range(2))
        before = other.is_closed()
        one.set_closed()
        assert (before, other.is_closed()) == (False, True)
        """
    lab.python(code).ends()
    spare.ends()
    lab.touch()
    assert [node.wait(), tracker.wait()] == [0, 0]
