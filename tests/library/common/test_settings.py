import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker import settings
from worker.env import BoolVar, ExtrasVar, FloatVar, IntVar, StrVar


def test_forced_beats_environment_beats_default(monkeypatch):
    assert settings.timeout == 600
    monkeypatch.setenv("TRACKER_TIMEOUT", "0")
    assert settings.timeout == 0
    settings.timeout = 5
    try:
        with settings.override(timeout=0):
            assert settings.timeout == 0
        assert settings.timeout == 5
    finally:
        del settings.timeout
    monkeypatch.setenv("TRACKER_TIMEOUT", "  ")
    assert settings.timeout == 600


def test_a_derived_default_follows_its_source_until_it_is_set(monkeypatch):
    assert settings.connect_timeout == 15
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "any")
    with settings.override(timeout=77):
        assert settings.connect_timeout == 77
        monkeypatch.setenv("TRACKER_CONNECT_TIMEOUT", "3")
        assert settings.connect_timeout == 3


def test_a_misspelt_setting_is_an_error():
    with pytest.raises(AttributeError):
        settings.timout = 1
    with pytest.raises(AttributeError, match="timout"), settings.override(timout=1):
        pass


@pytest.mark.parametrize(("no", "yes"), [("false", "TRUE"), ("Off", " on "), ("NO", "Yes\r"), ("0", "1")])
def test_booleans(monkeypatch, no, yes):
    for text, value in ((no, False), (yes, True)):
        monkeypatch.setenv("SOME", text)
        assert BoolVar("SOME", None).get() is value


@pytest.mark.parametrize(
    ("kind", "value"), [(IntVar, True), (IntVar, "10"), (BoolVar, 1), (FloatVar, "1"), (StrVar, 1), (ExtrasVar, "a")]
)
def test_set_refuses_the_wrong_type(kind, value):
    with pytest.raises(TypeError, match="SOME"):
        kind("SOME", None).set(value)


def test_guard_restores_also_after_an_exception():
    var = IntVar("SOME", 1)
    with var.guard(2):
        with pytest.raises(KeyError), var.guard(0):
            assert (var.get(), os.environ["SOME"]) == (0, "0")
            raise KeyError
        assert var.get() == 2
    assert "SOME" not in os.environ


@pytest.mark.parametrize(
    ("text", "value", "written"),
    [
        ("a[x, y], b", {"a": ["x", "y"], "b": []}, "a[x,y],b"),
        ("", {}, ""),
        ("a[x,,y,],,b[],", {"a": ["x", "y"], "b": []}, "a[x,y],b"),
        ("a[x, [[[]], y]", {"a": ["x", "[[[]]", "y"]}, "a[x,[[[]],y]"),
    ],
)
def test_extras(monkeypatch, text, value, written):
    monkeypatch.setenv("SOME", text)
    var = ExtrasVar("SOME", {})
    assert var.get() == value
    var.set(value)
    assert os.environ["SOME"] == written


@given(st.dictionaries(st.text("ab_1", min_size=1), st.lists(st.text("xy.-", min_size=1))))
def test_extras_read_back(value):
    var = ExtrasVar("SOME", {})
    with var.guard(value):
        assert var.get() == value


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "soon"])
def test_slow_ms_must_be_finite_and_not_negative(monkeypatch, text):
    monkeypatch.setenv("TRACKER_SLOW_MS", " 2.25 ")
    assert settings.slow_ms == 2.25
    monkeypatch.setenv("TRACKER_SLOW_MS", text)
    with pytest.raises(ValueError, match="TRACKER_SLOW_MS must be a finite non-negative number"):
        assert settings.slow_ms


@pytest.mark.parametrize("text", ["rack=r7,gpu=h100", " rack = r7 ; gpu=h100,", "rack=r7 gpu=h100"])
def test_labels(monkeypatch, text):
    monkeypatch.setenv("TRACKER_LABELS", text)
    assert settings.labels == {"rack": "r7", "gpu": "h100"}


def test_the_job_includes_slurms_attempt(monkeypatch):
    assert settings.job is None
    monkeypatch.setenv("SLURM_JOB_ID", "5512")
    assert settings.job == "5512"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert settings.job == "5512-r2"
