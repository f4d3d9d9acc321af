"""A bundle is anybody's file."""

import json
import re
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.lab import ROOT
from tracker.logs.record import Record
from tracker.logs.saved import Log
from tracker.records import bundle, events, words
from tracker.records.html import as_html

ACTIVE = "<script>\x1b[2J\x1b]0;\n"
PROVENANCE = {"event": "provenance", "role": "a", "host": "a", "line": "a", "folder": "a", "commit": "a", "python": "a"}


def recorded():
    first, formed, *rest = events.read(ROOT / "tests/fixtures/d1a72a5/launchers/record.jsonl")[0]
    launched = {**formed, **PROVENANCE, "hosts": [], "is_dirty": True, "packages": [["torch", "2"]]}
    return [first | {"line": "a"}, formed | {"roles": ["a", "b"]}, launched, *rest]


@pytest.fixture
def made(tmp_path):
    """Makes a bundle with some members replaced, or with None left out."""
    path, line = tmp_path / "job.zip", Record(1.0, 0, "a", "info", 1, "hello", role="trainer")
    bundle.write(path, recorded(), "finished", 0, Log([[line]], True, []))
    with zipfile.ZipFile(path) as archive:
        usual = {name: archive.read(name) for name in archive.namelist()}

    def make(changes=(), method=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, data in (usual | dict(changes)).items():
                if data is not None:
                    archive.writestr(name, data)
        return path

    return make


def test_it_gives_back_the_story_and_the_lines_and_unpacks_nothing(made, tmp_path):
    path = made({"../beside": "x", "report.txt": ACTIVE})
    assert f"see `tracker logs {path} --rank" in words.as_text(bundle.read_story(path, print))
    assert [(one.message, one.role) for page in bundle.read_log(path, print).pages for one in page] == [
        ("hello", "trainer")
    ]
    assert not (tmp_path.parent / "beside").exists()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"bundle.json": None}, "is no bundle"),
        ({"bundle.json": '{"format": 2}'}, "newer format"),
        ({"bundle.json": "[" * 5000}, "damaged"),
        ({"record.jsonl": ""}, "is empty"),
        ({"record.jsonl": b"\xff"}, "damaged in its first line"),
    ],
)
def test_one_that_is_not_as_we_write_it_is_refused(made, changes, said):
    with pytest.raises(ValueError, match=said):
        bundle.read_story(made(changes), print)


def test_so_is_one_that_is_cut_short_or_cannot_be_read_within_bounds(made):
    with pytest.raises(ValueError, match="is no bundle"):
        bundle.read_story(made(method=zipfile.ZIP_BZIP2), print)
    (path := made()).write_bytes(path.read_bytes()[:-100])
    assert bundle.is_one(path)
    with pytest.raises(ValueError, match="cut short"):
        bundle.read_story(path, print)


PLACES = [(index, key) for index, event in enumerate(recorded()) for key in event]
VALUES = [ACTIVE, [ACTIVE], [[ACTIVE, ACTIVE]], [[ACTIVE, 0, 10**12]], {ACTIVE: 1}, None, -1, 10**400, 1e300, "\ud800"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(PLACES), st.sampled_from([ACTIVE, *VALUES]), max_size=6))
def test_whatever_its_record_holds_stays_text_or_is_refused(made, changes):
    changed = recorded()
    for (index, key), value in changes.items():
        changed[index][key] = value
    path = made({"record.jsonl": "".join(f"{json.dumps(event)}\n" for event in changed)})
    try:
        told = bundle.read_story(path, lambda warning: None)
    except ValueError as error:
        assert str(path) in str(error)
        return
    assert "\x1b" not in words.as_text(told)
    assert not re.search(b"<script|\x1b", as_html(told).encode())


def test_a_write_that_fails_leaves_the_earlier_file(made, tmp_path):
    def pages():
        raise OSError(28, "No space left on device")
        yield

    before = (path := made()).read_bytes()
    with pytest.raises(ValueError, match="No space left"):
        bundle.write(path, recorded(), "finished", 0, Log(pages(), True, []))
    assert (path.read_bytes(), list(tmp_path.glob(".*"))) == (before, [])
