"""Where a job's time went, from its record."""

import pytest

from tracker.records import story, words


class Record:
    """A job that takes 5 s to start, and then makes a step a second."""

    def __init__(self):
        self.time, self.generation, self.events = 0, 0, []
        self.add("started", "forming", id="6f1c")

    def add(self, event, phase="running", after=0, **facts):
        self.time += after
        self.events.append({"time": self.time, "event": event, "phase": phase, "generation": self.generation, **facts})
        return self

    def trains(self, first, last, shows_steps=True):
        return self.add("formed", after=1, world_size=2, hosts=[]).counts(first, last, shows_steps)

    def counts(self, first, last, shows_steps=True, source="lines", series=1):
        began = self.time + 5
        for step in (first, last) * shows_steps:
            points = [{"time": began + one - first, "step": one, "epoch": 0, "position": one} for one in (first, step)]
            shown = {"step": step, "source": source, "series": series, "stride": 1}
            shown |= {"total": 500, "steps_per_second": 1, "eta_seconds": 500 - step}
            self.add("progress", **shown, first=points[0], latest=points[1])
        self.time = began + last - first
        return self

    def fails(self, restarts=True, **facts):
        self.add("failure", since=self.time, host="gpu1", **facts)
        if restarts:
            self.add("restarting", "forming", after=2)
            self.generation += 1
        return self

    def told(self, phase="finished"):
        told = story.tell(self.add("ended", phase).events, phase, 0)
        assert sum(told["breakdown"].values()) == pytest.approx(told["seconds"])
        return told


def parts(told):
    return {part: round(seconds) for part, seconds in told["breakdown"].items() if round(seconds)}


def test_work_after_the_last_checkpoint_is_repeated_and_the_failure_is_charged_for_it():
    told = Record().trains(1, 130).fails().trains(101, 200).told()
    assert parts(told) == {"starting": 9, "training": 200, "repeated": 30, "recovering": 3}
    assert (told["useful_seconds"], told["failures"][0]["lost_seconds"]) == (200, 30 + 3 + 4)


@pytest.mark.parametrize(("resumes_at", "repeated", "lost"), [(101, 31.5, 30 + 60 + 3 + 4), (131, 1.5, 3 + 4)])
def test_time_after_the_last_step_is_not_repeated_steps_but_is_lost_with_them(resumes_at, repeated, lost):
    told = Record().trains(1, 130).add("warning", after=60).fails().trains(resumes_at, 200).told()
    assert (told["breakdown"]["repeated"], told["breakdown"]["unknown"]) == (repeated, 58.5)
    assert told["failures"][0]["lost_seconds"] == pytest.approx(lost, abs=1.5)


@pytest.mark.parametrize("end", ["restarting", "requeued"])
def test_a_planned_end_is_charged_for_what_it_has_cost(end):
    record = Record().trains(1, 121).add(end, "forming")
    record.generation += 1
    assert record.trains(101, 200).told()["events"][0]["lost_seconds"] == 21 + 1 + 4


def test_the_report_of_a_job_that_is_still_hung_says_so_and_has_no_rate():
    record = Record().trains(1, 96)
    assert "step 96 of 500, 1 steps a second, 6 min 44 s left" in words.as_text(story.tell(record.events, "running", 0))
    record.add("stall", after=60, since=101, ranks=[1], host="gpu1")
    text = words.as_text(story.tell(record.events, "running", 0))
    assert text.startswith("Job 6f1c is stalled by rank 1 on gpu1\n")
    assert "step 96 of 500\n" in text and "`tracker stacks 6f1c`" in text


def test_a_report_opens_with_its_incidents_and_what_to_do_and_has_each_stack_once():
    stack = 'File "train.py", line 16, in load\n  batches.get()'
    body = "".join(f"\n  {line}" for line in stack.splitlines())
    record = Record()
    for _ in range(5):
        record.trains(1, 10).add("stall", after=8, since=record.time, ranks=[1], host="gpu1", text=f"Stalled{body}")
        record.time += 22
        record.fails(rank=1, kind="hang", traceback=stack, text=f"First failure: hung{body}")
    record.trains(1, 10).add("waiting", text="Waiting: a save").add("warning", kind="new", text="Warning: odd")
    text = words.as_text(record.told())
    headline, *summary = text.partition("\n\n")[0].splitlines()
    assert headline == "Job 6f1c has finished, with 1 warning (new), after 5 failures, the last of rank 1 on gpu1"
    assert [line[23:] for line in summary] == [
        "2 more of these kinds, which are told below",
        *["First failure: hung (47 s lost)"] * 3,
        "Waiting: a save",
        "Warning: odd",
        "Look at train.py:16 in load. `tracker logs 6f1c --rank 1` has the lines that led to the last failure",
    ]
    assert (text.count("batches.get()"), text.count("The same stack as at")) == (1, 9)


def test_a_crash_loop_that_saves_nothing_has_nothing_useful():
    record = Record()
    for count in (1, 2, 3):
        record.trains(1, 10).fails(count < 3, repeats=count, is_programs=count > 1)
    told = record.told("failed")
    assert (told["useful_seconds"], parts(told)["repeated"]) == (0, 30)
    assert all(failure["is_programs"] for failure in told["failures"])


def test_a_job_that_never_passes_its_set_up_has_nothing_useful():
    told = Record().trains(1, 50, shows_steps=False).fails(False, was_starting=True).told("failed")
    assert parts(told) == {"starting": 55}


def test_without_steps_as_in_a_record_of_an_earlier_release_the_time_is_unknown():
    told = Record().trains(1, 96, shows_steps=False).fails().trains(1, 96, shows_steps=False).told()
    assert parts(told) == {"starting": 1, "unknown": 200, "recovering": 3}
    assert told["useful_seconds"] is None and dict(words.facts(told))["Useful"].startswith("not known")


def test_only_the_time_in_which_steps_rose_is_useful():
    record = Record().trains(1, 100).add("warning", after=96).counts(1, 50, series=2).add("warning", after=50)
    told = record.counts(1, 50, source="collectives", series=3).told()
    assert told["useful_seconds"] == pytest.approx(150, abs=3)
    assert words._useful(told).startswith("at least 4")


def test_collectives_alone_make_no_time_useful():
    assert Record().trains(1, 1, shows_steps=False).counts(1, 50, source="collectives").told()["useful_seconds"] is None


@pytest.mark.parametrize("ending", ["moving", "started"])
def test_a_stall_has_its_true_start_and_ends_also_when_the_tracker_is_resumed(ending):
    record = Record().trains(1, 96, shows_steps=False)
    record.add("stall", after=60, since=101, ranks=[1], host="gpu1").add(ending, after=46).add("warning", after=10)
    told = record.told()
    (stall,) = told["stalls"]
    assert (stall["start"], stall["seconds"], stall["end"], stall["outcome"]) == (101, 106, 207, "moving")
    assert (parts(told)["stalled"], told["blamed"]) == (106, {})
