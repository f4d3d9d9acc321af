import json
import os
import pty
import socket

import pytest

from support.lab import HOST, IDLE, free_port
from tracker_proto import __version__


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "-n", 0], "(-n) must be a whole number from 1"),
        (["serve", "-n", 1_000_001], "from 1 to 1,000,000"),
        (["serve"], "Missing option '-n'"),
        (["serve", "-n", 1, "--port", "9-1"], "a range A-B"),
        (["serve", "-n", 1, "--host", "127.0.0.1", "--port", "TAKEN"], "already in use; choose another with --port"),
        (["serve", "-n", 1, "--host", "198.51.100.1", "--port", 0], "use --advertise"),
        (["serve", "-n", 1, "--address-file", "no/such/folder"], "Cannot write --address-file"),
        (["serve", "-n", 1, "--log-file", "no/such/folder"], "Cannot open --log-file"),
        (["serve", "-n", 1, "--port", "TAKEN", "--log-pipeline", "nope"], "available ops"),
        (["serve", "-n", 1, "--port", 0, "--http-port", "TAKEN"], "choose another with --http-port"),
        (["serve", "-n", 1, "--tls-cert", "x"], "both --tls-cert and --tls-key"),
        (["serve", "-n", 1, "--address-file-mode", "999"], "not a mode like 0640"),
        (["run", "-n", 2, "--", "no-such-program"], "no program 'no-such-program'"),
        (["run", "-n", 5000, "true"], "4096"),
        (["run", "-n", 2, "--world-size", 4, "true"], "add --serve"),
        (["run", "--address", "host:port", "true"], "bad port"),
        (["status"], "No job of yours is running; see `tracker report` for the last, or give --address\n"),
        (["logs", "--file", "absent"], "Cannot read --file absent"),
        (["frobnicate"], "No such command"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line(lab, arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = lab.tracker(*(taken.getsockname()[1] if word == "TAKEN" else word for word in arguments)).ends(2)
    assert words in process.err
    assert len(process.err.splitlines()) == 1


def test_version_and_help(lab):
    assert lab.tracker("--version").ends().out == f"cluster-tracker {__version__}\n"
    for command in ([], ["serve"], ["run"], ["status"], ["logs"], ["stacks"], ["stop"], ["doctor"], ["env"]):
        assert "Example" in lab.tracker(*command, "--help").ends().out
    assert "..." not in lab.tracker("--help").ends().out.partition("Commands:")[2]
    assert "See `tracker report --help`" in lab.tracker("report", "--html").ends(2).err


def test_status_follows_a_job_to_its_end(lab):
    lab.serve(2, "--job", "j")
    first = lab.worker(IDLE, task=0)
    lab.await_joined(1)
    assert lab.status() == {
        "job": "j",
        "phase": "forming",
        "generation": 0,
        "restarts": 0,
        "excluded": [],
        "unhealthy": [],
        "world_size": 2,
        "joined": 1,
        "missing": ["1"],
        "workers": [{"rank": None, "task_id": "0", "host": HOST, "pid": first.pid, "state": "joined", "role": None}],
        "failure": None,
        "stall": None,
        "note": None,
        "stopped": None,
        "waiting": None,
        "progress": None,
        "stragglers": [],
        "held": [],
        "debugged": [],
        "slowdown": None,
        "hosts": [],
        "warnings": [],
    }
    assert lab.ask("status").ends().out.startswith("Job j is waiting for 1 more worker\n1 of 2 joined; missing task 1")
    screen, terminal = pty.openpty()
    live, watcher = (
        lab.ask("status", "--watch", stdout=terminal, env={"TERM": "xterm"}),
        lab.ask("status", "--watch", "--json"),
    )
    drawn = os.read(screen, 10_000)
    watcher.expect("forming")
    lab.worker(IDLE, task=1)
    watcher.expect("running")
    lab.touch()
    assert [json.loads(line)["phase"] for line in watcher.ends().out.splitlines()][-1] == "finished"
    assert b"Job j has finished" in drawn + (live.ends() and os.read(screen, 100_000))
    assert "says that the job has finished" in lab.ask("status").ends(1).err


def test_status_says_how_a_job_was_stopped(lab):
    lab.serve(2)
    plain, in_json = lab.ask("status", "--watch"), lab.ask("status", "--watch", "--json")
    for watcher in (plain, in_json):
        watcher.expect("waiting for 2 more|forming")
    lab.ask("stop").ends()
    assert "The job was stopped by `tracker stop` from 127.0.0.1\n" in plain.ends().out
    assert json.loads(in_json.ends().out.splitlines()[-1])["stopped"] == "by `tracker stop` from 127.0.0.1"


def test_env_shows_origins_hides_secrets_and_spots_misspellings(lab):
    variables = {"TRACKER_TIMEOUT": 5, "TRACKER_TOKEN": "s3cret", "TRACKER_ADRESS": "x", "TRACKER_PORT": "tcp://x:1"}
    out = lab.tracker("env", env=variables).ends().out
    rows = {line.split()[0]: line.split()[1:3] for line in out.splitlines()}
    assert (rows["TRACKER_TIMEOUT"], rows["TRACKER_HEARTBEAT_TIMEOUT"]) == (["5", "environment"], ["30", "default"])
    assert "TRACKER_ADRESS is not a setting; did you mean TRACKER_ADDRESS?" in out
    assert "s3cret" not in out
    assert "TRACKER_PORT" not in out


def test_doctor_stops_at_the_first_failure_and_takes_no_seat(lab):
    tracker = lab.serve(1, "--job", "ours")
    here = f"127.0.0.1:{lab.port}"
    for variables, failing in [
        ({}, "source"),
        ({"TRACKER_ADDRESS": here, "TRACKER_TIMEOUT": "soon"}, "source"),
        ({"TRACKER_ADDRESS_FILE": "absent"}, "file"),
        ({"TRACKER_ADDRESS": f"127.0.0.1:{free_port()}"}, "connection"),
        ({"TRACKER_ADDRESS": here, "TRACKER_TOKEN": "wrong"}, "token"),
        ({"TRACKER_ADDRESS": here, "TRACKER_JOB": "other"}, "job"),
    ]:
        assert lab.tracker("doctor", env=variables).ends(1).out.splitlines()[-1].split()[:2] == ["FAIL", failing]
    (lab.folder / "worker.py").touch()
    out = lab.ask("doctor", prefix=["prlimit", "--nofile=256"]).ends().out
    assert all(words in out for words in ("worker.py shadows", "descriptor limit is 256", "ok    version"))
    assert (tracker.running, lab.status()["joined"]) == (True, 0)


def test_doctor_names_a_name_that_does_not_resolve(lab):
    code = """
        import socket
        def unknown(*arguments, **more): raise socket.gaierror(-2, "Name or service not known")
        socket.getaddrinfo, sys.argv[1:] = unknown, ["doctor", "--address", "nowhere"]
        import tracker.cli; tracker.cli.main()
        """
    assert "FAIL  name" in lab.python(code).ends(1).out


def test_the_descriptor_limit_is_raised_or_the_way_is_told(lab):
    assert "ulimit -n 1100" in lab.serve(1000, prefix=["prlimit", "--nofile=256:256"]).err
    assert "ulimit" not in lab.serve(1000, prefix=["prlimit", "--nofile=256:4096"]).err


def test_import_worker_loads_no_other_third_party_package(lab):
    code = """
        files = {name: getattr(module, "__file__", None) or "" for name, module in sys.modules.items()}
        print(*{name.partition(".")[0] for name, file in files.items() if "-packages" in file})
        """
    loaded = {name for name in lab.python(code).ends().out.split() if not name.startswith("_")}
    # grpcio itself loads its companions, where they are installed.
    assert loaded - {"worker", "tracker_proto", "typing_extensions", "grpc_health", "grpc_reflection"} == {
        "grpc",
        "google",
    }


@pytest.mark.parametrize("framework", ["torch", "xgboost", "jax"])
def test_a_missing_framework_gives_a_hint(lab, framework):
    process = lab.python(f"sys.modules['{framework}'] = None\nimport worker.{framework}").ends(1)
    assert process.err.endswith(f"worker.{framework} needs {framework}: pip install {framework}\n")
