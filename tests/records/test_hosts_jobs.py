"""Hosts that keep failing, across jobs."""

from support.lab import HOST


def test_the_fourth_job_says_that_its_host_has_failed_three(lab):
    assert lab.json("hosts") == []
    crashes = [lab.tracker("run", "--", "sh", "-c", "kill -KILL $$") for _ in range(3)]
    assert [job.wait() for job in crashes] == [137] * 3
    job = lab.run(1, "until('go')")
    job.expect(rf"^Warning: {HOST} was blamed in 3 of its last 3 jobs \(signal\); see `tracker hosts`")
    lab.touch()
    job.ends()
    table, (totals,) = lab.tracker("hosts"), lab.json("hosts")
    assert [totals[key] for key in ("host", "jobs", "failures", "stalls")] == [HOST, 4, 3, 0]
    assert table.ends().out.splitlines()[1].split()[:4] == [HOST, "4", "3", "0"]
