"""No secret leaves its machine, by whichever way a rank says it."""

import json
import shlex
import sys

import pytest

from support.receiver import Receiver
from tracker_proto import limits

HUB, DATABASE, URLS, ARGUMENT = "made-up-for-the-hub", "made\\up'for\"etcd", "made-up-in-a-url", "made-up-argument"
VARIABLES = {"HF_TOKEN": HUB, "DB_PASSWORD": DATABASE}
TELLS_ALL = f"""
    import os, sys, json
    ours = [os.environ[name] for name in ("TRACKER_SEAT_TOKEN", "TRACKER_SEAT")]
    with open("ours", "w") as file: json.dump(ours, file)
    print(os.environ, sys.argv); print(json.dumps(dict(os.environ)), file=sys.stderr)
    from worker import bootstrap, log_tracker
    group = bootstrap()
    log_tracker(str(os.environ), variables=dict(os.environ), loss=0.25)
    url = "https://me:" + "{URLS[::-1]}"[::-1] + "@host/a"
    raise ValueError(os.environ["HF_TOKEN"], os.environ["DB_PASSWORD"], url, sys.argv[-1], ours)
    """


def kept(lab, *folders):
    return "".join(path.read_text() for name in folders for path in (lab.folder / name).rglob("*") if path.is_file())


def test_a_rank_that_tells_all_gives_nothing_away(lab):
    with Receiver() as receiver:
        flags = "--log-file", "logs/all", "--log-dir", "logs", "--notify", receiver.url
        (lab.folder / "logs").mkdir()
        command = sys.executable, lab.plain(TELLS_ALL), "--config", json.dumps({"api_key": ARGUMENT})
        job = lab.tracker("run", *flags, "--", *command, env=VARIABLES).ends(1)
    lab.tracker("report", "--html", "logs/story.html").ends()
    shown = job.out + job.err + kept(lab, "logs") + lab.tracker("logs").ends().out + json.dumps(receiver.taken)
    secrets = [HUB, "up'for", "up\\'for", URLS, ARGUMENT, *json.loads((lab.folder / "ours").read_text())]
    assert [secret for secret in secrets if secret in shown] == []
    assert "'HF_TOKEN': '[hidden]'" in job.out and "ValueError: ('[hidden]'" in receiver.taken[0]["text"]
    lines = map(json.loads, (lab.folder / "logs/all").read_text().splitlines())
    (fields,) = [line["fields"] for line in lines if line["fields"]]
    assert (fields["loss"], fields["variables"]["DB_PASSWORD"]) == (0.25, "[hidden]")


@pytest.mark.parametrize("source", ["argument", "address file", "token file"])
def test_a_worker_without_a_launcher_hides_its_token_and_what_it_sets_later(lab, source):
    tracker = lab.serve(1, **({"env": {"TRACKER_TOKEN": "made-up-for-the-job"}} if source == "argument" else {}))
    (lab.folder / "token").write_text("made-up-for-the-job" if source == "argument" else lab.published.token)
    path = "~/.config/cluster-tracker/token" if source == "token file" else "token"
    code = f"""
        token = open(os.path.expanduser({path!r})).read().strip()
        with bootstrap(token=token if {source == "argument"} else None):
            log_tracker(f"first {{token}}"); flush_logs()
            os.environ["LATE_PASSWORD"] = late = "made-up-" + "later"
            log_tracker(f"then {{late}}")
            raise ValueError(token, late)
        """
    lab.worker(code).ends(1)
    tracker.ends(1)
    assert [text for _, text in tracker.messages] == ["first [hidden]", "then [hidden]"]
    assert "ValueError: ('[hidden]', '[hidden]')" in tracker.err


def test_data_that_only_looks_secret_is_printed_as_it_is(lab):
    variables = {"EOS_TOKEN": "</s>", "PAD_TOKEN": "<|endoftext|>", "MAX_TOKENS": 4096, "POSTGRES_PASSWORD": "postgres"}
    words = shlex.split("--sort-key timestamp --key checkpoints/run1 --pin 48392011 git@host:repo ssh://git@host")
    line = " ".join([*map(str, variables.values()), *words])
    job = lab.tracker("run", "--", "sh", "-c", f"echo '{line}'", *words, env=variables).ends()
    assert job.out.rstrip().endswith(line)


def test_a_cut_leaves_no_half_of_a_secret(lab):
    code = f"""
        secret = os.environ["HF_TOKEN"]
        print("." * {limits.LAST_LINE_CHARS - 10} + secret, file=sys.stderr)
        raise ValueError("." * {limits.CAUSE_CHARS - 22} + secret)
        """
    job = lab.run(1, code, env=VARIABLES).ends(1)
    assert HUB[:8] not in job.out + job.err + json.dumps(lab.json("report"))


def test_a_line_that_comes_in_pieces_leaves_no_half_of_a_secret(lab):
    code = f"print('.' * {limits.LOG_LINE_CHARS - 10} + os.environ['HF_TOKEN'] + ' end')"
    ends = [line[-20:].lstrip(".") for line in lab.run(1, code, env=VARIABLES).ends().out.splitlines()]
    assert not any(HUB[:8] in end or HUB[-8:] in end for end in ends) and ends[-1].endswith(" end")


def test_a_logged_line_that_is_too_long_leaves_no_half_of_a_secret(lab):
    code = f"with bootstrap(): log_tracker('.' * {limits.LOG_LINE_CHARS - 10} + os.environ['HF_TOKEN'])"
    assert "..[hidden]… [9 characters cut]" in lab.run(1, code, env=VARIABLES).ends().out[-100:]


def test_a_stack_and_a_wrappers_own_variable_are_hidden(lab):
    waits = f"print('up'); until('go')  # {HUB}\nprint(os.environ['INNER_SECRET'], 'done')"
    wrapper = lab.plain(f"export INNER_SECRET=made-up-inside; {sys.executable} {lab.script(waits)}", "wrapper.sh")
    job = lab.tracker("run", "--", "sh", wrapper, env=VARIABLES)
    job.expect("up$")
    assert "until('go')  # [hidden]" in lab.tracker("stacks").ends().out
    lab.touch()
    assert "[hidden] done" in job.ends().out


def test_a_health_checks_output_and_a_warning_are_hidden(lab):
    job = lab.run(1, "pass", "--health-check", "echo denied: $HF_TOKEN; false", env=VARIABLES).ends(1)
    assert "denied: [hidden]" in job.err and HUB not in job.err
    job = lab.run(
        1,
        "print('step 0 loss 3.0\\nstep 1 loss 2.0'); print('step 2 loss nan', os.environ['HF_TOKEN']); until('go')",
        env=VARIABLES,
    )
    job.expect(r"the loss is nan.*\[hidden\]")
