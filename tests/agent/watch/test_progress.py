"""Which step a launcher reads off a script's lines. The lines are written in the forms that their programs print."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.printing import Launcher, bar, printing
from tracker.core.progress.count import Reading, Trust
from tracker.logs.patterns import StepPattern
from tracker_proto.v1 import tracker_pb2 as pb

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
    "[finetune] step {}/500 loss 0.003": 500,
    "train_retrieval: step {}/500 loss 0.3": 500,
    "test_autoencoder.py:12 step {} loss 0.3": 0,
    "eval_every=5 train: step {} loss 0.3": 0,
    "Train encoder: step {}": 0,
    "Training embedding, step {}": 0,
    "WARNING step {}": 0,
    "Sampling policy: step {} loss 0.3": 0,
    "[SpawnProcess-1] step {}": 0,
    "samples 224 | step {}": 0,
    "train batch {}": 0,
    bar("Epoch 3, val_loss=0.2"): 500,
    "| epoch   1 | {:5}/ 2928 batches | lr 20.00 | ms/batch 5.1 | loss  7.6 |": 2928,
    "epoch 001: {} / 100 loss=9.1": 100,
    "03/01 10:00:00 epoch {} loss 0.3, accuracy: 98/100, top5 0.99 (99/100)": 0,
    "[{}/500] [03/01 10:00:00] loss 0.3": 500,
    "Epoch [{}/90], Loss: 0.3": 90,
    "[2/5] Epoch {}, Loss: 0.3": 0,
    bar("Training generator"): 500,
    bar("Round two", unit="img", rest=", loss=0.3"): 500,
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
    "Test: [{}/500] Loss 0.4",
    "Validation, epoch {}: loss 0.4",
    "Generating: step {}/500",
    "micro step {} loss 0.3",
    "tokens per step {}",
    "Training: 1.{}kit [00:05, 11.20it/s]",
    "step {}: 12%|█▏        | 1.2G/5.0G [00:05<00:40, 11.2MB/s]",
    "attempt 2 of step {}",
    bar("Tokenize train"),
    bar("Load training data"),
    bar("train", unit="files"),
    bar() + "\x1b[A",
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


def test_beside_a_loss_one_rise_is_enough_since_steps_may_be_long():
    assert Launcher().sees("step 1/3 loss 0.5").shown is None
    assert Launcher().sees("step 1/3 loss 0.5", "step 2/3 loss 0.5").shown == (2, 3)
    assert Launcher().sees("Epoch 1: loss 0.5", "Epoch 2: loss 0.5").shown == (2, 0)


def test_a_count_gives_way_to_a_more_trusted_one_and_not_the_other_way():
    forms = ("Epoch {} loss 0.3", bar("Epochs"), "iter {} val_loss 0.3", "step {} loss 0.3", bar("Training"))
    for lower, higher in itertools.pairwise(forms):
        low, high = printing(lower, range(1, 30)), printing(higher, range(101, 105))
        assert Launcher().sees(*low, *high).shown[0] == Launcher().sees(*high, *low).shown[0] == 104


def test_the_phase_that_follows_a_finished_count_takes_over_at_once():
    first, second = printing("[pretrain] step {}/25 loss 0.3", range(26)), printing("[finetune] step {}/350 loss 0.1")
    assert Launcher().sees(*first, *second[:2]).shown == (20, 350)
    assert Launcher().sees(*first[:20], *second[:2]).shown == (19, 25)
    assert Launcher().sees(*first, *printing("step {}/350")).shown == (25, 25)
    assert Launcher().sees(*[f"epoch 1/2 {line}" for line in first], *second[:2]).shown == (25, 25)
    assert Launcher().sees(second[0], *first, second[1]).shown == (25, 25)
    assert Launcher(r"pretrain. step (?P<step>\d+)/(?P<total>\d+)").sees(*first, *second).shown == (25, 25)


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


@pytest.mark.parametrize(
    ("lines", "left"),
    [
        (printing("rank 0 | step {}/500"), 440),
        (printing(bar("Epochs")), 440),
        (printing("Epoch {}/90 loss 0.3"), 30),
        (printing("Epoch 3/3 step {}/500"), 440),
        (printing("samples {0} | step {0}/500"), 440),
        ([*printing("step {}/500"), "epoch 1 loss 0.3", "step 70/500"], 430),
        ([*printing("Epoch 1/10 step {}/500"), "Epoch 2/10 step 70/500"], 430),
        (["Epoch 1/10", *printing("step {}/500"), "Epoch 2/10", "step 70/500"], 430),
        (["Epoch 1/3", *printing("step {}/60"), "Epoch 2/3", "step 10/60"], 50 + 60),
        (["Epoch 0/3", *printing("step {}/60"), "Epoch 1/3", "step 10/60"], 50 + 60),
        (printing("Epoch {}/9\n60/60 - 3s - loss: 0.3", [1, 2, 3]), 6 * 60),
        (["Epoch 1/3", *printing("step {}/60"), "Epoch 2/3", "best in epoch 1", "step 10/60"], 50 + 60),
        (["Epoch 1/90", *printing("Epoch {}/90 loss 0.3", [1, 2])], 88),
        ([*printing(bar("Epoch 1/9")), bar("Epoch 2/9").format(60), bar("Epoch 2/9").format(70)], 430),
        ([bar("Epoch 9/9").format(0), *printing("step {}/500")], None),
        (["Epoch 1/10", *printing("step {}/500")], None),
        (["Starting epoch 1", *printing("step {}/500")], None),
        (["trial 0", *printing("step {}/500")], None),
        ([*printing("step {}/60"), "Epoch 1/3 is over", "step 10/60"], None),
        (["Epoch 1/3 loss 0.3", *printing("step {}/60"), "Epoch 2/3 loss 0.3", "step 10/60"], None),
        (printing("Epoch 1/10 step {}/500"), None),
        (printing("episode 3 step {}/500"), None),
        (printing("fold 1 epoch {}/90 loss 0.3"), None),
        (printing("batch {}/500 loss 0.3"), None),
        (printing(bar()), None),
        (printing(bar("Steps") + "\x1b[A"), None),
        ([*printing(bar()), "epoch 1 loss 0.3", bar().format(70)], None),
    ],
)
def test_the_time_left_is_right_or_withheld(lines, left):
    launcher = Launcher().sees(*lines)
    assert launcher.shown and launcher.left == left


def test_a_bar_that_shows_the_next_epoch_before_it_begins_again_has_made_no_step():
    first, second = bar("Epoch 1/3", total=60), bar("Epoch 2/3", total=60)
    launcher = Launcher().sees(*printing(first), second.format(60), second.format(10))
    assert (launcher.steps.latest.position, launcher.left) == (70, 50 + 60)


def test_a_frameworks_epochs_give_the_time_left_from_the_start_even_if_one_is_missed():
    launcher = Launcher().sees("", loop=Reading(10, 60, 0, 3, is_exact=True))
    assert launcher.left == 50 + 120
    assert launcher.sees("", loop=Reading(20, 60, 1, 3, is_exact=True)).left == 40 + 60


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


def test_a_bars_first_frame_says_nothing_of_where_it_resumes():
    assert Launcher().sees(*printing(bar(), [0, 301, 302, 303, 304])).steps.first.step == 301


def test_a_count_stays_trusted_through_a_frame_without_its_loss():
    launcher = Launcher().sees(*printing("step {}: time 3, loss 0.3"), "step 70: time 3")
    assert (launcher.shown, launcher.steps.weight) == ((70, 0), Trust.LINES_WITH_LOSS)


def test_a_count_of_epochs_takes_no_epoch_from_their_headings():
    launcher = Launcher().sees(*printing("Epoch {0}/90\nEpoch {0}/90 loss 0.3"))
    assert launcher.shown == (60, 90) and not launcher.steps.latest.HasField("epoch")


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


COUNTERS = (
    bar("Generating"),
    "model.bin:  12%|█▏        | 1.{}G/5.00G [00:05<00:40, 11.2MB/s]",
    "shard: 1.{}GB [00:05, 11.2MB/s]",
    "copied part {}",
    "12:00:01 wrote shard-000{}.tar in 3 s",
    "seen {}, loss 0.5, waiting for data 3%",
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


def test_a_frameworks_loop_is_a_sign_of_life_without_any_line():
    assert Launcher().sees("", loop=Reading(1)).sees("", "", loop=Reading(2)).progress.rose_at(0) == 2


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
