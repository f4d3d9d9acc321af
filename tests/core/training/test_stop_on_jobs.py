"""--stop-on and --restart-args, and where a job's warnings show afterwards."""

import pytest

from support.lab import eventually

GOES_BAD = """
    import signal, time
    signal.signal(signal.SIGTERM, lambda *_: open("saved", "w"))
    for step, loss in enumerate(["2.5", "2.4", "2.3", "nan"], 1):
        print(f"step {step} loss {loss}")
    time.sleep(SECONDS)
    """


def test_stop_on_ends_the_job_before_it_can_save_or_restart(lab):
    job = lab.run_plain(2, GOES_BAD.replace("SECONDS", "600"), "--stop-on", "NaN", "--max-restarts", 2).ends(1)
    assert "Failed: --stop-on nan ends the job, because the loss is nan at step 4" in job.err
    assert job.err.endswith("tracker: the job has failed, with 1 warning (nan)\n")
    assert "restarting" not in job.err and not (lab.folder / "saved").exists()
    assert [one["kind"] for one in lab.json("report")["failures"]] == ["warning"]


def test_a_job_that_finishes_with_a_warning_says_so_wherever_it_is_summed_up(lab):
    job = lab.run_plain(1, GOES_BAD.replace("SECONDS", "0")).ends()
    assert job.err.endswith("tracker: the job has finished, with 1 warning (nan)\n")
    assert lab.json("ls", "--all")[0]["warnings"] == lab.json("report")["warnings"] == ["nan"]
    assert "WARNINGS" in lab.tracker("ls", "--all").ends().out
    assert lab.tracker("report").ends().out.splitlines()[0].endswith("with 1 warning (nan)")


@pytest.mark.parametrize("flags", [[], ["--warm"]], ids=["cold", "warm"])
def test_restart_args_reach_only_later_generations(lab, flags):
    code = """
        import os, sys, time
        print(sys.argv[1:])
        while not os.path.exists("go"): time.sleep(0.02)
        sys.exit(0 if sys.argv[1:] else 1)
        """
    job = lab.run_plain(1, code, "--max-restarts", 1, "--restart-args", "--init_from=resume --name 'a b'", *flags)
    eventually(lambda: job.messages and (not flags or "are parked" in job.err), "the first generation")
    lab.touch()
    assert [text for _, text in job.ends().messages] == ["[]", "['--init_from=resume', '--name', 'a b']"]
    assert "cold" not in job.err


def test_restart_args_with_an_open_quote_are_refused(lab):
    assert "no closing quotation" in lab.run_plain(1, "", "--restart-args", "--name 'a").ends(2).err
