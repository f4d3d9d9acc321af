"""Which step a launcher reads off a script's lines. The lines are written in the forms that their programs print."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.agent.watch.progress import Progress
from tracker.logs.step_pattern import StepPattern
from tracker_proto.v1 import tracker_pb2 as pb
from worker._watch.samples import Sample


class Launcher:
    """Reads one seat, once for each second's lines."""

    def __init__(self, pattern="", believed=None):
        self.progress = Progress(range(1), 1, "gpu1", pattern, set() if believed is None else believed, 0)
        self.now, self.steps, self.warnings = 0, pb.Steps(), []

    def sees(self, *seconds):
        for lines in seconds:
            self.now += 1
            dated = [(line, 0) for line in lines.split("\n")]
            observer = SimpleNamespace(sample=Sample())
            self.progress.read([SimpleNamespace(seat=0, loop=None, observer=observer, take_lines=dated.copy)], self.now)
            if seen := self.progress.news(self.now):
                self.steps = seen.steps if seen.HasField("steps") else self.steps
                self.warnings += [warning.text for warning in seen.warnings]
        return self

    @property
    def shown(self):
        return (self.steps.latest.step, self.steps.total) if self.steps.source else None


def printing(form, steps=range(10, 70, 10)):
    return [form.format(step) for step in steps]


def bar(label="", total=500, unit="it", rest=""):
    return f"{label and label + ': '} 12%|█▏        | {{}}/{total} [00:05<00:40, 11.20{unit}/s{rest}]"


TRAINING = {
    "step {}/500": 500,
    "Step {} of 500, loss 0.31": 500,
    "iter {}: loss 3.1415, time 412.20ms, mfu 31.20%": 0,
    "[titan] 2026-03-01 10:00:00,123 - root - INFO - \x1b[31mstep: {:2}  \x1b[32mloss:  8.1234  memory: 9.1GiB": 0,
    " [2026-03-01 10:00:00] iteration {:8}/     500 | consumed samples:  640 | lm loss: 1.04E+01 |": 500,
    "[{}]\ttrain-rmse:0.31234\teval-rmse:0.45": 0,
    "Epoch: [0][{}/500]\tTime 0.1 (0.1)\tLoss 2.3": 500,
    "{{'loss': 0.4, 'global_step': {}}}": 0,
    "Epoch(train) [1][ {}/500]  lr: 1e-2 loss: 0.3": 500,
    "batch 32, grad steps 4, step {}, loss 0.3": 0,
    "[MainProcess] train loss 0.3, val loss 0.4, step {}": 0,
    "step {}/1_000": 1000,
    "step {}/10k": 0,
    "step {}/1e5": 0,
    bar(): 500,
    bar("Epoch 0", rest=", v_num=0, train_loss=0.2"): 500,
    "Training: {}it [00:05, 11.20it/s]": 0,
}


@pytest.mark.parametrize(("form", "total"), TRAINING.items())
def test_a_training_loops_lines_give_its_step(form, total):
    assert Launcher().sees(*printing(form)).shown == (60, total)


NOT_TRAINING = (
    bar("model.safetensors", unit="MB"),
    bar("Loading checkpoint shards"),
    bar("Map", unit=" examples"),
    bar("Validation DataLoader 0"),
    bar("Evaluating"),
    bar("Epoch 1 val_loop", rest=", loss=0.3"),
    bar("train: Scanning labels"),
    bar("train-00001.parquet"),
    "eval step {}/500",
    "eval loss 0.3 step {}/500",
    "Evaluation of epoch 3 on the second split, batch {}/500",
    "dev batch {}/500 loss 0.3",
    "batch {} uploaded",
    "step: {} seconds",
    "step {}k",
    "retry: waiting for the server, iteration {}",
    "step {}.5 s",
    "time per step {} ms",
    "reading /data/batch{}/part.bin",
    "listening on port {}",
)


@pytest.mark.parametrize("form", NOT_TRAINING)
def test_other_counts_give_no_step(form):
    assert Launcher().sees(*printing(form)).shown is None


@pytest.mark.parametrize("form", NOT_TRAINING)
def test_they_mislead_nothing_when_they_interrupt_the_training(form):
    launcher = Launcher().sees(*printing("step {}/500, loss 0.3"), *printing(form, range(1, 400, 10)))
    assert launcher.shown == (60, 500)


def test_a_guess_needs_several_rises_in_one_shape():
    assert Launcher().sees("Step 1: fetch", "Step 2: unpack", "Step 3: build", "Step 4: run").shown is None
    assert Launcher().sees(*printing("step {}", [1, 2, 3])).shown is None
    assert Launcher().sees(*printing("batch {}", [32, 16, 32, 8, 64, 16, 32])).shown is None


def test_a_shape_that_has_proved_itself_is_believed_at_once_after_a_restart():
    Launcher(believed=(believed := set())).sees(*printing("step {}"))
    assert Launcher(believed=believed).sees("step 41").shown == (41, 0)


def test_of_two_plain_bars_neither_is_shown_until_one_has_outlasted_the_other():
    launcher = Launcher().sees(*printing(bar(total=60)), *printing(bar(total=900), range(1, 5)))
    assert launcher.shown is None
    assert launcher.sees(*printing(bar(total=900), range(5, 12))).shown == (11, 900)


@pytest.mark.parametrize(("epoch", "left"), [("Epoch {}/3", 100 + 80), ("Epoch {}", None)])
def test_a_count_that_begins_again_gives_the_time_left_only_with_the_number_of_epochs(epoch, left):
    first, second = (bar(epoch.format(number), total=100) for number in (1, 2))
    steps = Launcher().sees(*printing(first, range(20, 101, 20)), *printing(second, [10, 20])).steps
    assert (steps.latest.epoch, steps.latest.step, steps.latest.position) == (2, 20, 120)
    assert (steps.left if steps.HasField("left") else None) == left


def test_torchvisions_lines_give_no_time_left_for_one_epoch_as_if_it_were_the_jobs():
    steps = Launcher().sees(*printing("Epoch: [3]  [  {}/5005]  eta: 0:10:00  loss: 6.9")).steps
    assert (steps.latest.epoch, steps.latest.step, steps.HasField("left")) == (3, 60, False)


@pytest.mark.parametrize("form", ["step {{}}/{} loss 0.3", "Epoch 1/1, step {{}}/{}"])
def test_an_evaluation_that_prints_in_the_trainings_own_form_begins_no_epoch(form):
    training, evaluation = form.format(500), form.format(90)
    launcher = Launcher().sees(*printing(training), *printing(evaluation, [20, 40, 60, 80]))
    assert launcher.shown == (60, 500)
    steps = launcher.sees(training.format(70)).steps
    assert (steps.latest.position, steps.left) == (70, 430)


def test_epochs_may_differ_in_length():
    steps = Launcher().sees(*printing("step {}/65"), "step 10/72").steps
    assert (steps.latest.epoch, steps.latest.step, steps.total) == (2, 10, 72)


def test_a_timestamps_words_do_not_make_another_count():
    launcher = Launcher().sees(*printing("Thu Dec 31 11:59:59 PM step {}"), "Fri Jan 1 12:00:00 AM step 70")
    assert launcher.shown == (70, 0)


def test_a_pattern_outweighs_every_guess():
    launcher = Launcher(r"seen (?P<step>[\d,]+) of (?P<total>\d+)").sees(*printing("step {}"), "seen 1,200 of 9000")
    assert launcher.shown == (1200, 9000)


@pytest.mark.parametrize(("pattern", "advice"), [("(", "no regular expression"), (r"(\d+)", "a group named step")])
def test_a_bad_pattern_is_refused(pattern, advice):
    with pytest.raises(ValueError, match=advice):
        StepPattern(pattern)


def test_a_slow_pattern_is_given_up_with_a_warning():
    launcher = Launcher(r"(?P<step>\d+) (a|aa)+$").sees(*["1 " + "a" * 80 + "!"] * 5, *printing("step {}"))
    assert (launcher.shown, len(launcher.warnings)) == ((60, 0), 1)
    assert launcher.warnings[0].startswith("--progress is too slow")


@pytest.mark.parametrize("loss", ["loss nan", "loss: NaN", "loss=tensor(nan)", "'loss': nan,"])
def test_a_loss_that_turns_to_nan_is_told_once_with_its_step(loss):
    launcher = Launcher().sees(*printing("step {} loss 0.3"), *printing(f"step {{}} {loss}", [70, 80]))
    assert launcher.warnings == [f"the loss is nan at step 70, on rank 0 on gpu1: step 70 {loss}"]


@pytest.mark.parametrize("form", ["step {} loss 0.3 val_loss=nan", "step {} loss 0.3 (nanoGPT)", "loss nanny {}"])
def test_a_loss_that_was_never_a_number_is_no_news(form):
    assert not Launcher().sees(*printing(form)).warnings


COUNTERS = (
    bar("Generating"),
    "model.bin:  12%|█▏        | 1.{}G/5.00G [00:05<00:40, 11.2MB/s]",
    "shard: 1.{}GB [00:05, 11.2MB/s]",
    "copied part {}",
    "12:00:01 wrote shard-000{}.tar in 3 s",
    "Epoch {}: loss 0.5, waiting for data 3%",
    "answered {} requests, retries: 0",
    "{}.5% done",
)
NO_COUNTERS = (
    "connection refused, attempt {}/100",
    "request {} failed, retrying",
    "waiting for the server ({})",
    "2026-03-01 10:00:{0},1{0} alive",
    "20260301-1000{} alive",
    "[17723592{}] alive",
    "alive for {} seconds",
    "alive for 1m{}s",
    "alive, elapsed={}",
    "alive, retries: {}",
    "alive, load 0.{}",
    "alive, lr {}e-5",
    "Training:  12%|█▏        | 60/500 [00:{0}<01:{0}, {0}it/s]",
)


@pytest.mark.parametrize("form", COUNTERS + NO_COUNTERS)
def test_any_counter_is_a_sign_of_life_but_no_clock_or_retry_is(form):
    progress = Launcher().sees(*printing(form, [10, 20, 30, 40, 50]), "done").progress
    assert progress.rose_at(0) == (5 if form in COUNTERS else -math.inf)


def test_a_counter_with_a_total_is_followed_through_lines_that_differ():
    assert Launcher().sees("cats.png (1/9)", "dogs.jpg (2/9)").progress.rose_at(0) == 2


def test_a_gauge_or_a_roll_call_is_no_counter_but_a_count_that_begins_again_is():
    assert Launcher().sees(*printing("queue {}", [5, 3, 4, 6, 2, 7, 8, 1, 9])).progress.rose_at(0) == -math.inf
    assert Launcher().sees(*["worker 1 is up\nworker 2 is up"] * 3).progress.rose_at(0) == -math.inf
    assert Launcher().sees(*printing("scored {}", [1, 2, 3, 4, 1, 2])).progress.rose_at(0) == 6


PIECES = st.sampled_from(
    ["step ", "epoch ", "/", "0", "7", "9" * 15, " loss ", "\n", "%|x| ", " [0:1<?, 1it/s]", "\udcff"]
)


@given(st.lists(st.lists(PIECES, max_size=9).map("".join), max_size=12))
def test_any_lines_give_a_message_that_can_be_sent(seconds):
    steps = Launcher(believed={"step #", "bar "}).sees(*seconds).steps
    assert pb.Steps.FromString(steps.SerializeToString()).latest.position >= steps.first.position
