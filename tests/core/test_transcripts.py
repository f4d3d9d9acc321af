"""The core's main stories. After a deliberate change, `pytest --rewrite` updates them, and the diff is the review."""

from pathlib import Path

import pytest

from support.transcript import play


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("transcripts").iterdir()), ids=lambda path: path.stem)
def test_the_core_does_what_the_transcript_says(path, request):
    played = play(path.read_text())
    if request.config.getoption("--rewrite"):
        path.write_text(played)
    assert played == path.read_text()
