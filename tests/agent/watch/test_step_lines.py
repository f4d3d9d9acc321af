"""Lines in the forms that real training code prints, with made-up values."""

import pytest

from support.printing import Launcher

CLOCK = "2026-03-01 10:00:00"
TQDM = " 12%|█▏        | {n}/500 [00:05<00:40, 11.20it/s"

FORMATS = {  # The form, its total, and whether that is the whole job's.
    "nanoGPT": ("iter {n}: loss {loss}, time 412.20ms, mfu 31.20%", 0, False),
    "modded-nanogpt": ("step:{n}/500 train_time:4006ms step_avg:400.64ms", 500, True),
    "llm.c": ("step {n:4}/500 | train loss {loss} | norm 1.2 | lr 1.00e-04 | (80.1 ms | 5100 tok/s)", 500, True),
    "litgpt": ("Epoch 1 | iter {n} step {n} | loss train: {loss}, val: n/a | iter time: 80.10 ms", 0, False),
    "fairseq": (CLOCK + " | INFO | train_inner | epoch 001: {n:6} / 500 loss={loss}, num_updates={n}", 500, False),
    "timm": ("Train: 0 [{n:4}/500 (  4%)]  Loss: {loss} (6.91)  Time: 0.310s,  825.11/s  LR: 1.000e-05", 500, False),
    "torchtune": ("1|{n}|Loss: {loss}: " + TQDM + "]", 500, False),
    "Megatron": (
        f" [{CLOCK}] iteration {{n:8}}/     500 | consumed samples: 640 | elapsed time per iteration (ms): 81.0 |"
        " learning rate: 1.0E-04 | global batch size: 64 | lm loss: {loss} | loss scale: 1.0 | grad norm: 1.1 |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |",
        500,
        True,
    ),
    "detectron2": ("[03/01 10:00:00 d2.utils.events]:  eta: 0:03:00  iter: {n}  total_loss: {loss}  lr: 0.1", 0, False),
    "Keras 3": ("{n:3}/500 ━━━━━━━━━━━━━━━━━━━━ 3s 5ms/step - accuracy: 0.5100 - loss: {loss}", 500, False),
    "Keras 2": ("{n:3}/500 [==>...........................] - ETA: 3s - loss: {loss} - accuracy: 0.51", 500, False),
    "CleanRL": ("global_step={n}, episodic_return=[21.]", 0, False),
    "SB3": ("| time/              |      |\n|    iterations      | {n}   |\n|    loss            | {loss} |", 0, False),
    "XGBoost": ("[{n}]\tvalidation_0-logloss:{loss}", 0, False),
    "LightGBM": ("[{n}]\tvalid_0's auc: 0.61\tvalid_0's binary_logloss: {loss}", 0, False),
    "CatBoost": ("{n}:\tlearn: 0.71\ttest: 0.72\tbest: 0.72 ({n})\ttotal: 169ms\tremaining: 2m 49s", 0, False),
    "MaxText": (
        "I0301 10:00:00.100000 1383 metric_logger.py:200] completed step: {n}, seconds: 0.6, TFLOP/s/device: 130.1,"
        " total_weights: 4096, loss: {loss}",
        0,
        False,
    ),
    "DiT": (f"[{CLOCK}] (step={{n:07}}) Train Loss: {{loss}}, Train Steps/Sec: 2.10", 0, False),
    "PaddleOCR": ("[2026/03/01 10:00:00] ppocr INFO: epoch: [1/9], global_step: {n}, lr: 0.1, loss: {loss}", 0, False),
    "OpenNMT": (
        f"[{CLOCK},100 INFO] Step {{n:3}}/  500; acc: 40.1; ppl: 9.1; xent: 2.2; 900/800 tok/s; 9 sec",
        500,
        True,
    ),
    "Ultralytics": ("      1/100      3.61G      1.482      1.812      332        640: " + TQDM + "]", 500, False),
    "PyTorch's MNIST": ("Train Epoch: 1 [{n}/500 (11%)]\tLoss: {loss}", 500, False),
    "PyTorch's tutorial": ("loss: {loss}  [{n:5}/  500]", 500, False),
    "DCGAN": ("[0/25][{n}/500] Loss_D: {loss} Loss_G: 2.1 D(x): 0.9", 500, False),
    "MMEngine": ("03/01 10:00:00 - mmengine - INFO - Iter(train) [{n:4}/500]  lr: 1e-2  loss: {loss}", 500, True),
    "diffusers": ("Steps: " + TQDM + ", lr=0.0001, step_loss={loss}]", 500, True),
}


def lines(form, steps, loss):
    return [form.format(n=step, loss=loss) for step in steps]


@pytest.mark.parametrize("name", FORMATS)
def test_it_gives_the_step_and_no_wrong_time_left_and_no_warning(name):
    form, total, is_whole = FORMATS[name]
    launcher = Launcher().sees(*lines(form, range(10, 70, 10), 0.31))
    assert (launcher.shown, launcher.left, launcher.warnings) == ((60, total), 440 if is_whole else None, [])


@pytest.mark.parametrize("name", [name for name, (form, *_) in FORMATS.items() if "{loss}" in form])
def test_its_nan_is_told(name):
    form = FORMATS[name][0]
    assert len(Launcher().sees(*lines(form, range(10, 70, 10), 0.31), *lines(form, [70, 80], "nan")).warnings) == 1
