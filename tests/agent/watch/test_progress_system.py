"""Steps and slowness of real frameworks, in scripts that never import us."""

import importlib.util
import re
import sys

import pytest

from support.lab import ROOT, eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

GLOO = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1}
PACED = ROOT / "benchmarks/scripts/paced_torch.py"

TRAINER = """
    import time, torch
    from transformers import Trainer, TrainingArguments
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            time.sleep(0.05)
            return {"loss": super().forward(x).sum()}
    data = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 200
    arguments = TrainingArguments("out", use_cpu=True, max_steps=4321, eval_strategy="steps", eval_steps=10)
    Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data).train()
    """
LIGHTNING = """
    import time, lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch, number):
            time.sleep(0.05)
            return self.layer(batch).sum()
        def validation_step(self, batch, number): time.sleep(0.02)
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
    train, validation = (torch.utils.data.DataLoader(torch.ones(size, 2)) for size in (30, 50))
    lightning.Trainer(accelerator="cpu", max_epochs=99, logger=False).fit(Model(), train, validation)
    """
TQDM = """
    import time
    from tqdm import tqdm, trange
    for _ in trange(40, desc="Downloading"): time.sleep(0.1)
    for step in trange(4321):
        time.sleep(0.05)
        for _ in trange(30 * (step % 40 == 39), leave=False): time.sleep(0.1)
    """
XGBOOST = """
    import time, numpy, xgboost
    class Slowly(xgboost.callback.TrainingCallback):
        def after_iteration(self, *ignored): time.sleep(0.05)
    data = xgboost.DMatrix(numpy.eye(9), label=numpy.arange(9))
    xgboost.train({"nthread": 1}, data, 4321, evals=[(data, "train")], callbacks=[Slowly()])
    """


@pytest.mark.parametrize(
    ("code", "total", "source"),
    [(TRAINER, 4321, "framework"), (LIGHTNING, 30, "framework"), (TQDM, 4321, "tqdm"), (XGBOOST, None, "lines")],
    ids=["trainer", "lightning", "tqdm", "xgboost"],
)
def test_the_step_is_known_unasked_and_no_other_count_is_ever_shown(lab, code, total, source):
    (job := lab.run_plain(1, code, env=GLOO)).expect("formed")
    shown = []

    def has_gone_through_an_evaluation():
        assert job.running
        shown.extend(filter(None, [lab.status()["progress"]]))
        return shown and (shown[-1]["step"] > (12 if code == TRAINER else 45) or (shown[-1].get("epoch") or 0) > 1)

    eventually(has_gone_through_an_evaluation, seconds=200)
    assert {one["total"] for one in shown} == {total}
    assert shown[-1]["source"] == source and 0 < shown[-1]["steps_per_second"] < 25
    assert (shown[-1]["eta_seconds"] is None) == (source != "framework")


def test_lightning_with_two_optimizers_reaches_its_total_and_its_nan_is_told_though_its_bar_prints_nothing(lab):
    code = """
        import os, time, lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.automatic_optimization = torch.nn.Linear(2, 1), False
            def training_step(self, batch, number):
                time.sleep(0.01 if os.path.exists("go") else 0.3)
                self.log("loss", float("nan") if number > 9 else 0.5, prog_bar=True)
                for optimizer in self.optimizers(): optimizer.step()
            def configure_optimizers(self): return [torch.optim.SGD(self.parameters(), lr=0.1) for _ in "ab"]
        trainer = lightning.Trainer(accelerator="cpu", max_steps=400, logger=False, enable_checkpointing=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(999, 2)))
        """
    (job := lab.run_plain(1, code, env=GLOO)).expect(r"^Warning: the loss is nan at step \d+", 200)
    lab.touch("go")
    job.ends()
    progress = lab.json("report")["progress"]
    assert (progress["step"], progress["total"]) == (400, 400)


def test_a_straggler_is_named_with_its_line_and_then_a_slowdown_and_a_nan(lab):
    job = lab.tracker("run", "-n", 3, "--slow-window", 4, sys.executable, PACED, "--slower=0.8", env=GLOO)
    job.expect(r"^Straggler: rank 2 on .* in load_batch", 200)
    lab.touch("slow-disk")
    job.expect(r"^Slowdown: .* in load_batch")
    job.expect(r"^Warning: the loss is nan at step \d+")
    (lab.folder / "slow-disk").unlink()
    job.expect("the slowdown is over")
    assert re.findall(r"^(?:Straggler: rank \d|Stalled)", job.err, re.M) == ["Straggler: rank 2"]


def test_a_slow_gpu_is_named_through_its_start_events(lab):
    code = """
        import support.nccl, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        while True:
            torch.cuda._sleep(150_000_000 * (5 if dist.get_rank() == 1 else 1))
            dist.all_reduce(loss := torch.ones(1))
            loss.item()
        """
    env = {"PYTHONPATH": ROOT / "tests", "TORCH_NCCL_ENABLE_TIMING": 1}
    job = lab.run_plain(3, code, "--slow-window", 5, env=env)
    assert "GPU" in job.expect(r"^Straggler: rank 1 on .*", 100)[0]


def test_a_bar_into_a_file_gives_few_lines_and_always_its_last(lab):
    code = "import time\nfrom tqdm import trange\nfor _ in trange(120): time.sleep(0.1)"
    frames = re.findall(r"\d+/120", lab.run_plain(1, code).ends().err)
    assert frames[-1] == "120/120" and len(frames) < 8
