"""Warm restarts with real frameworks give the result of a cold start."""

import sys

import pytest

ENDING = """
import os, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not os.path.exists("go"): time.sleep(0.02)
    raise SystemExit(3)
"""
PATCHES_THE_LOSS = """
import torch
class Smoothed(torch.nn.CrossEntropyLoss):
    def forward(self, *arguments): return 2 * super().forward(*arguments)
torch.nn.CrossEntropyLoss = Smoothed
from transformers.models.bert.modeling_bert import BertConfig, BertForSequenceClassification
torch.manual_seed(0)
config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
print("result", BertForSequenceClassification(config)(torch.tensor([[1, 2]]), labels=torch.tensor([1])).loss.item())
"""
MAKES_AN_OPTIMIZER = """
import sys, torch
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
{before}
print("is early", "torch._dynamo" in sys.modules)
torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
print("result", torch.rand(1).item())
"""


def restart(lab, script, said):
    job = lab.tracker("run", "--max-restarts", 1, "--warm", sys.executable, lab.plain(script + ENDING))
    job.expect("result", 180)
    job.expect(said, 180)
    job.expect("are parked", 180)
    lab.touch()
    texts = [text for _, text in job.ends(seconds=180).messages]
    cold, warm = (text for text in texts if text.startswith("result"))
    assert warm == cold
    return texts


def test_a_model_that_is_imported_after_a_patch_has_the_patch(lab):
    restart(lab, PATCHES_THE_LOSS, "only partly warm, because train.py:5")


@pytest.mark.parametrize(
    "before",
    [
        "torch.relu = lambda x: x",
        "torch.nn.Linear.forward = lambda self, x: x",
        "import os; os.environ['TORCHDYNAMO_DISABLE'] = '1'",
    ],
)
def test_the_compiler_is_left_to_a_script_that_changes_what_it_takes_in(lab, before):
    texts = restart(lab, MAKES_AN_OPTIMIZER.format(before=before), "before torch._dynamo is imported")
    assert "is early True" not in texts


def test_a_variable_that_is_set_late_matters_only_if_the_compiler_reads_it(lab):
    before = "import os; os.environ['NCCL_HOSTID'] = 'a'"
    assert "is early True" in restart(lab, MAKES_AN_OPTIMIZER.format(before=before), "are parked")
    (lab.folder / "go").unlink()
    before = "import os; os.environ['SYMPY_DEBUG'] = 'False'"
    texts = restart(lab, MAKES_AN_OPTIMIZER.format(before=before), "it uses SYMPY_DEBUG, which the script sets first")
    assert "is early True" not in texts


def test_seeds_and_defaults_are_nothing_to_the_import_of_the_compiler(lab):
    script = """
        import gc, random, numpy, torch
        def state():
            tensors = sum(issubclass(type(one), torch.Tensor) for one in gc.get_objects())
            draws = random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]
            return tensors, draws, torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.is_grad_enabled()
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        before = state()
        import torch._dynamo
        assert state() == before
        """
    lab.start(sys.executable, lab.plain(script)).ends(seconds=180)
