"""When a loss has turned to NaN, and when the word is no news."""

import pytest

from support.printing import Launcher, printing
from tracker.core.progress.count import Reading

NAN = float("nan")


def told_at(form, values):
    warnings = Launcher().sees(*(form.format(step, value) for step, value in enumerate(values, 1))).warnings
    return [int(text.split()[6].rstrip(",")) for text in warnings]


@pytest.mark.parametrize("loss", ["loss nan", "loss: NaN", "loss=tensor(nan)", "'loss': nan,"])
def test_a_loss_that_turns_to_nan_is_told_once_with_its_step(loss):
    launcher = Launcher().sees(*printing("step {} loss 0.3"), *printing(f"step {{}} {loss}", [70, 80]))
    assert launcher.warnings == [f"the loss is nan at step 70, on rank 0 on gpu1: step 70 {loss}"]


@pytest.mark.parametrize(
    "form",
    [
        "step {}/60 loss 0.3 val_loss=nan",
        "step {}/60 loss 0.3 (nanoGPT)",
        "step {}/60 loss 0.4 | loss nan count: 0",
        "step {} loss 0.4\nsample: why is my loss NaN after one epoch?",
        "step {} loss 0.4 grad_norm nan",
        "step {} loss 0.4 aux_loss 0.0 grad_norm nan",
        "step {} loss 0.0 grad_norm 0.1",
        "step {}/600 loss nan",
        "episode 3 step {}/60 loss nan",
        "step {}/60 loss nanny",
    ],
)
def test_the_word_alone_is_no_news(form):
    assert not Launcher().sees(*printing(form, range(1, 61))).warnings


@pytest.mark.parametrize(
    ("form", "values", "steps"),
    [
        ("step {} loss 0.4 val_loss {}", [0.5, *[NAN] * 9] * 3, []),
        ("step {} loss 0.4 val_loss {}", [0.5, 0.5, NAN], [3]),
        ("step {} actor_loss {}", [0.5, NAN, NAN, NAN, *[0.5, *[NAN] * 5] * 3], []),
        ("step {} loss {}", [NAN] * 24 + [0.3] * 5 + [NAN], [30]),
        ("step {0} acc {1} loss {1}", [0.3, 0.3, NAN], [3]),
        ("step {} loss {}", [0.0, 0.0, NAN], []),
        ("step {} loss {}", [10.9] + [NAN] * 9, [5]),
        ("step {}/20 loss {} loss_scale 1.0", [NAN] * 20, [11]),
    ],
)
def test_it_is_news_where_a_number_used_to_be(form, values, steps):
    assert told_at(form, values) == steps


def test_one_that_passes_does_not_use_up_the_warning_but_another_like_it_is_no_news():
    assert told_at("step {} loss {}", [0.3, 0.3, NAN] * 3 + [NAN] * 9) == [3, 12]


def test_warnings_are_few_however_often_it_returns():
    assert len(told_at("step {} loss {}", [one for n in range(5) for one in [0.3, 0.3, *[NAN] * 4**n]])) == 3


def test_the_trainers_zero_beside_a_nan_gradient_is_a_nan():
    line = "{{'loss': '{}', 'grad_norm': '{}', 'learning_rate': '4e-05', 'epoch': '0.2'}}".format
    assert len(Launcher().sees(line(0.4, 1.2), line(0.3, 1.1), line(0, "nan")).warnings) == 1
    assert len(Launcher().sees(*[line(0, "nan")] * 4).warnings) == 1


def test_a_line_with_no_step_is_told_with_the_jobs():
    launcher = Launcher().sees(*printing("step {}\nloss 0.3"), "loss nan")
    assert launcher.warnings == ["the loss is nan at step 60, on rank 0 on gpu1: loss nan"]


@pytest.mark.parametrize(("steps", "is_told"), [([1, 2, 3, 4], True), ([1, 1, 1, 1], False)])
def test_a_frameworks_loop_gives_its_loss_once_for_each_step(steps, is_told):
    launcher = Launcher()
    for step in steps:
        launcher.sees("", loop=Reading(step, 100, is_exact=True, losses="train_loss=nan"))
    assert launcher.warnings == (["the loss is nan at step 4, on rank 0 on gpu1: train_loss=nan"] if is_told else [])


@pytest.mark.parametrize(
    ("lines", "last"),
    [
        ("step 70 loss 2.5e-05", 2.5e-5),
        ("step 70 loss -0.5.", -0.5),
        ("step 70 loss 0.2 aux_loss 7 val_loss 9", 0.2),
        ("step 70 loss 0.2\neval loss 9\n{'train_runtime': 12, 'train_loss': 3.1}", 0.2),
    ],
)
def test_the_last_loss_is_the_trainings_own(lines, last):
    assert Launcher().sees("initial loss 11", *printing("step {} loss 0.3"), lines).steps.loss == last


def test_steps_without_a_loss_have_none():
    assert not Launcher().sees(*printing("step {} of training, val_loss 0.3")).steps.HasField("loss")
