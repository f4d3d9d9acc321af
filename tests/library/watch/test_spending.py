"""Which of a script's own lines count as waiting for other ranks."""

import pytest

from worker._watch.samples import Sample, Spot
from worker._watch.spending import Window


@pytest.mark.parametrize(
    ("source", "waits", "communicates"),
    [
        ("comm.Allreduce(mine, total)", True, True),
        ("parts = comm.gather(mine)", True, False),  # Tensors have this method too.
        ("batch = comm.recv(source=0)", True, False),
        ("MPI.Request.waitall(requests)", True, False),
        ("loss.backward()", True, False),
        ("batch = load(step)", False, False),
    ],
)
def test_a_native_call_is_known_by_the_line_that_makes_it(tmp_path, source, waits, communicates):
    (script := tmp_path / "train.py").write_text(source)
    frame, window = (str(script), 1, "<module>"), Window(60, 0)
    window.hear(Sample(glances=[(Spot((frame,), frame, ""), 10)]), 1)
    pace = window.pace(0)
    assert (pace.waiting, pace.communicates) == (waits, communicates)
