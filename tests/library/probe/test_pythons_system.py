"""The probe in other environments than ours. `make test-all` installs the interpreters."""

import pytest

from support import debugged, harmless, probed
from support.lab import ROOT
from support.network import need

PYTHONS = sorted(ROOT.glob(".venv-pythons/*/bin/python"))
STUCK = "import time\ndef load(): time.sleep(600)\nload()"


@pytest.fixture(params=PYTHONS or [None], ids=lambda path: path and path.parents[1].name)
def python(request):
    return request.param or pytest.skip("needs `make .venv-pythons/ready`")


@pytest.mark.parametrize("name", harmless.SCRIPTS)
def test_a_script_prints_writes_and_exits_as_under_plain_python(lab, python, name):
    harmless.check(lab, name, python)


@pytest.mark.parametrize("name", probed.ENDINGS)
def test_a_script_is_said_to_end_only_when_it_does(lab, python, name):
    probed.check_ending(lab, name, python)


def test_it_finds_the_line_and_the_exception(lab, python):
    lab.tracker("run", "--hang-warn", 2, python, lab.plain(STUCK)).expect("^Waiting: .* at train.py:2 in load")
    assert ": KeyError: 3\n" in lab.tracker("run", python, "-c", "{}[3]").ends(1).err


def test_it_works_behind_uv_run(lab):
    need("uv")
    command = "uv", "run", "--offline", "--no-project", "python", lab.plain("raise KeyError(3)")
    assert ": KeyError: 3\n  At train.py:1" in lab.tracker("run", *command).ends(1).err


def test_a_rank_can_be_debugged_in_every_way(lab, python):
    debugged.check_every_way_in(lab, python)
