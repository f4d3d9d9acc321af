"""Programs that train wrongly or waste their machines, and correct ones that look like them, with what is due."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.hang_model import ROOT

WINDOW = 3.0


class Case(NamedTuple):
    name: str
    kind: str = ""
    """Of the one warning that is due, if any."""
    says: str = ""
    """A pattern for its text, in which `{mark}` stands for a marked line of the script."""
    ranks: int = 2
    gpus: int = 0

    @property
    def script(self) -> Path:
        return ROOT / "benchmarks/scripts" / ("wrong_gpu.py" if self.gpus else "wrong_torch.py")

    @property
    def id(self) -> str:
        return self.name.replace(":", "-") + f"-{self.gpus}-gpus" * bool(self.gpus)


_SAME = "ranks 0-1 repeat each other's work: .* all 8 batches"
_CORRECT = (
    *("accumulation", "local_sgd", "averaged_by_hand", "teacher_and_evaluation", "two_optimizers", "every_nth_batch"),
    *("slice_of_each_batch", "tensor_parallel", "pipeline", "sweep", "port_that_works", "idle_on_one_core"),
    *("accelerate", "trainer", "lightning"),
)
CASES = (
    Case("inner_model", "unsynced", "ranks 0-1 train Net without averaging .* inside it at .*:{call} in train"),
    Case("inner_model_with_metrics", "unsynced", "ranks 0-1 probably train Net without averaging"),
    Case("trainer:wrong", "unsynced", "train Net without averaging .* in compute_loss"),
    Case("no_sampler", "same_data", _SAME + " .*:{read} in batches"),
    Case("unsharded_stream_in_fsdp", "same_data", _SAME),
    Case("accelerate:wrong", "same_data", _SAME),
    Case("lightning:wrong", "same_data", _SAME),
    Case("no_set_epoch", "same_order", "ranks 0-1 read the same order in each epoch at .*:{read} in batches"),
    Case("world_of_one", "world", "ranks 0-1 train alone: torch's world has a size of 1, and 2 ranks"),
    Case("port_of_its_own", "master", "rank 1 looks for rank 0 .*:{meet} in .* has replaced MASTER_PORT"),
    Case("slow_dataset", "input_bound", "ranks 0-1 wait .* Samples at .*:{decode} in __getitem__ with no workers"),
    Case("slow_worker", "input_bound", "ranks 0-1 wait .* Samples at .*:{decode} in __getitem__ with 1 worker"),
    Case("one_core", "cores", "2 busy processes of ranks 0-1 on .* share 1 core, .* their affinity"),
    *map(Case, _CORRECT),
    Case("all_on_the_first", "gpu_use", "ranks 0-1 on .* share GPU 0 while GPU 1 is unused", gpus=2),
    Case("context_on_the_first", "gpu_use", "GPU 0 on .* loses .* to rank 1, whose work", gpus=2),
    Case("leak", "gpu_memory", "rank 0 on .* will run out of GPU memory in about", ranks=1, gpus=1),
    Case("starved", "input_bound", "rank 0 waits .* the GPU is idle for .*:{decode} in", ranks=1, gpus=1),
    Case("all_on_the_first", gpus=1),
    Case("one_each", gpus=2),
    Case("growing_cache", ranks=1, gpus=1),
    Case("runs_ahead", ranks=1, gpus=1),
)
