"""Real jobs, and webhooks on loopback."""

import json
import re
import signal
import sys
import time

import pytest

from support.lab import HOST, eventually, free_port, is_alive
from support.receiver import SECRET, SILENCE, Receiver

FAILS_ONCE = """
    import os, sys, time
    def load(): raise ValueError("hf_secret <!channel> @everyone $(touch ran) " + str(os.environ.get("TRACKER_NOTIFY")))
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        for step in range(1, 8):
            print(f"step {step}/50", flush=True)
            time.sleep(0.05)
        load() if os.environ["RANK"] == "1" else time.sleep(60)
    """
WAITS = "import os, time\nprint('up', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.02)"


def test_one_message_is_enough_to_act_on_and_gives_no_secret_away(lab):
    with Receiver() as receiver:
        flags = "--max-restarts", 1, "--job", "llm", "--log-pipeline", r"redact('hf_\w+')", "--log-dir", "logs"
        variables = {"TRACKER_NOTIFY": f"\ufeff{receiver.url} \r"}
        job = lab.run_plain(2, FAILS_ONCE, *flags, "--notify-command", "cat >> told", env=variables).ends()
    failure, ended = receiver.taken
    name = lab.json("report")["id"]
    assert failure["text"].replace("\u200b", "").splitlines() == [
        f"llm ({name}): First failure: rank 1 on {HOST}: ValueError: [redacted] &lt;!channel&gt; @everyone "
        "$(touch ran) None",
        "At train.py:3 in load, at step 7",
        "Restarting: the group forms again (restart 1 of 1)",
        f"More: tracker report {name}",
    ]
    assert [failure[key] for key in ("event", "id", "job", "rank", "kind")] == ["failure", name, "llm", 1, "exception"]
    assert (ended["event"], ended["outcome"]) == ("ended", "finished")
    in_full, also_ended = map(json.loads, (lab.folder / "told").read_text().splitlines())
    assert (in_full, also_ended) == (failure, ended) and "in load" in failure["traceback"]
    kept = [path.read_text() for path in lab.folder.rglob("*.jsonl")]
    assert len(kept) == 2 and SECRET not in "".join([job.out, job.err, *kept, json.dumps(receiver.taken)])
    assert "hf_secret" not in json.dumps(in_full) and not (lab.folder / "ran").exists()


def test_a_stall_is_told_while_it_lasts_and_a_signal_still_sends_the_end(lab):
    code = "with bootstrap() as group:\n    if group.rank: until('go')\n    group.barrier()"
    with Receiver((429, {"Retry-After": "1.2"})) as receiver:
        job = lab.run(2, code, "--hang-warn", 1, "--notify", receiver.url)
        eventually(lambda: receiver.taken)
        job.signal(signal.SIGTERM)
        job.ends(128 + signal.SIGTERM)
    refused, repeated, _ = receiver.requests
    assert repeated.at - refused.at >= 1.2
    stall, ended = receiver.taken
    assert re.search(
        rf"Stalled: rank 1 on {HOST} .* in until.*\n.*no --hang-timeout\nMore: tracker stacks ", stall["text"]
    )
    assert (ended["outcome"], "by SIGTERM" in ended["text"]) == ("stopped", True)


IMPATIENT = """
    from tracker.cli import main
    from tracker.telling.notify import notifier
    notifier.CLOSING_SECONDS = 3.0
    main()
    """


def test_dead_receivers_hold_up_no_restart_and_no_other_receiver(lab):
    with Receiver(then=SILENCE) as silent, Receiver(then=404) as gone, Receiver() as sound:
        urls = silent.url, gone.url, f"http://127.0.0.1:{free_port()}/{SECRET}", sound.url
        flags = [word for url in urls for word in ("--notify", url)]
        flags += "--max-restarts", 1, "--notify-command", "echo $$ >> pids; exec sleep 99"
        command = "run", "-n", 2, *flags, sys.executable, lab.plain(FAILS_ONCE)
        job = lab.start(sys.executable, lab.plain(IMPATIENT, "impatient.py"), *command)
        eventually(lambda: sound.events == ["failure", "ended"])
        job.ends(0, seconds=20)
    assert [request.body["event"] for request in gone.requests] == ["failure", "ended"]
    assert [request.body["event"] for request in silent.requests] == ["failure", "ended"]
    warned = re.findall(r"warning: cannot notify (--notify URL \d|--notify-command)", job.err)
    assert set(warned) == {"--notify URL 1", "--notify URL 2", "--notify URL 3", "--notify-command"}
    assert SECRET not in job.err and "waiting up to 3 s for the last notification" in job.err
    eventually(lambda: [is_alive(int(pid)) for pid in (lab.folder / "pids").read_text().split()] == [False, False])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_no_command_outlives_the_tracker(lab, number):
    # `timeout` makes a process group of its own.
    command = "echo $$ >> pids; timeout 99 sh -c 'echo $$ >> pids; touch begun; exec sleep 99'; true"
    job = lab.run_plain(1, WAITS, "--notify-on", "formed", "--notify-command", command)
    lab.await_file("begun")
    pids = [int(pid) for pid in (lab.folder / "pids").read_text().split()]
    while job.running:
        job.signal(number)
        time.sleep(0.2)
    eventually(lambda: not any(map(is_alive, pids)), "the command's end", seconds=20)


@pytest.mark.parametrize("is_hosted", [True, False], ids=["in a launcher", "apart"])
def test_one_launcher_says_that_the_tracker_is_lost(lab, is_hosted):
    with Receiver() as receiver:
        variables = {"TRACKER_NOTIFY": receiver.url}
        if is_hosted:
            tracker = lab.run_plain(1, WAITS, "--world-size", 3, env=variables)
            tracker.expect("^export ")
        else:
            tracker = lab.serve(2, env=variables)
        joining = "run", "--address-file", lab.address_file, sys.executable, lab.plain(WAITS, "joiner.py")
        launchers = [lab.tracker(*joining, env=variables) for _ in range(2)]
        eventually(lambda: tracker.out.count("] up") == 2 + is_hosted)
        tracker.kill()
        eventually(lambda: receiver.taken)
        lab.touch()
        for launcher in launchers:
            launcher.wait()
    (lost,) = receiver.taken
    assert (lost["event"], lost["id"]) == ("lost", lab.json("report")["id"])
    assert f"The launcher on {HOST} has lost the tracker" in lost["text"]


def test_a_tracker_that_is_killed_between_generations_is_told_of_too(lab):
    with Receiver() as receiver:
        tracker = lab.serve(2, "--max-restarts", 1)
        joining = "run", "--address-file", lab.address_file, sys.executable, lab.plain(WAITS)
        stays = lab.tracker(*joining, env={"TRACKER_NOTIFY": receiver.url, "TRACKER_RECONNECT_TIMEOUT": 1})
        leaves = lab.tracker(*joining)
        eventually(lambda: tracker.out.count("] up") == 2)
        leaves.kill()
        tracker.expect("restarting: ")
        eventually(lambda: lab.status()["joined"] == 1)
        tracker.kill()
        stays.wait()
    assert [one["event"] for one in receiver.taken] == ["lost"]


def test_doctor_sends_a_trial_message_also_through_apprise(lab):
    pytest.importorskip("apprise")
    with Receiver() as receiver, Receiver(then=403) as refuses:
        urls = f"{receiver.url},json://{receiver.address}/apprise {refuses.url}"
        doctor = lab.tracker("doctor", "--notify", env={"TRACKER_NOTIFY": urls}).ends(1)
    assert [line.split()[0] for line in doctor.out.splitlines()] == ["ok", "ok", "FAIL"]
    assert "TRACKER_NOTIFY URL 3: it answers 403 Forbidden" in doctor.out and SECRET not in doctor.out + doctor.err
    own, apprises = receiver.taken
    assert own["event"] == "trial" and apprises["message"] == own["text"]


def test_a_bad_url_is_refused_before_any_rank_starts(lab):
    job = lab.tracker("run", "--notify", f"hooks.example/{SECRET}", "touch", "ran").ends(2)
    assert "the --notify URL is no URL" in job.err and SECRET not in job.err and not (lab.folder / "ran").exists()


def test_a_job_that_asks_for_neither_loads_neither(lab):
    job = lab.tracker("run", "true", env={"PYTHONPROFILEIMPORTTIME": 1}).ends()
    assert "tracker.server.service" in job.err
    assert not re.search(r"telling\.notify|server\.requeue|apprise|urllib\.request", job.err)
