import dataclasses
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.logs import Grep, Level, Op, Pipeline, Ranks, Record, Sample, all_ops, parse


def record(message="text", rank=0, seq=1, time=100.0, level="info", **fields):
    return Record(time, rank, "host", level, seq, message, fields)


def run(spec, *records):
    return list(parse(spec, all_ops(sys.modules[__name__])).apply(records))


@dataclasses.dataclass(frozen=True)
class AddField(Op):
    name: str = "added"

    def __call__(self, record):
        return dataclasses.replace(record, fields={self.name: object(), "plain": 1})


@dataclasses.dataclass(frozen=True)
class Broken:
    def __call__(self, record):
        raise RuntimeError(record.message)


def test_a_pipeline_is_a_value():
    pipeline = parse("level('warning') | ranks(0, 1) | sample(0.1, seed=7)")
    assert pipeline.ops == (Level("warning"), Ranks(0, 1), Sample(0.1, 7))
    assert repr(pipeline.ops[0]) == "Level(name='warning')"
    assert pipeline[0] + pipeline[1:] == pipeline
    assert parse("  ") == Pipeline()
    with pytest.raises(dataclasses.FrozenInstanceError):
        pipeline.ops[0].name = "info"


def test_only_json_types_survives_slices_and_wins_sums():
    loose = Pipeline((AddField(),), only_json_types=False)
    assert [one.only_json_types for one in (loose[:1], loose + loose, loose + Pipeline())] == [False, False, True]
    assert set(next(loose.apply([record()])).fields) == {"added", "plain"}
    assert run("add_field", record())[0].fields == {"plain": 1}


@pytest.mark.parametrize("pattern", [r"a|b", r"hf_\w+", r"\bword\b", r"\(#\)", "two  spaces"])
def test_a_pattern_means_what_it_says(pattern):
    assert parse(f"grep('{pattern}') | grep(pattern=\"{pattern}\")").ops == (Grep(pattern),) * 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nope", "available ops: dedupe, drop, grep"),
        ("level('info'", "not a valid"),
        ("level('info') |", "not a valid"),
        ("level(info)", "not a valid"),
        ("grep(__import__('os').getcwd())", "not a valid"),
        ("sample(0.1, rate=0.2)", "given both by position, as 0.1, and by keyword, as 0.2"),
        ("sample(2)", "a rate from 0 to 1"),
        ("level('loud')", "one of debug"),
        ("grep('(')", "regular expression"),
        ("truncate", "missing a required argument"),
    ],
)
def test_mistakes_are_value_errors(spec, message):
    with pytest.raises(ValueError, match=message):
        parse(spec)


@given(
    st.lists(
        st.sampled_from(["grep", "ranks", "sample", "(", ")", "|", "'", "\\", "1", ",", "=", "-", "[", "]", " ", "\0"])
    )
)
def test_any_spec_is_parsed_or_raises_a_value_error(parts):
    try:
        assert all(isinstance(op, Op) for op in parse("".join(parts)).ops)
    except ValueError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("spec", "kept"),
    [
        ("level('warning')", ["beta"]),
        ("level('WARN')", ["beta"]),
        ("ranks(0, 2)", ["alpha", "gamma"]),
        ("grep('ph|mm')", ["alpha", "gamma"]),
        ("drop('^a')", ["beta", "gamma"]),
        ("ranks(1) | truncate(2)", ["be… [2 characters cut]"]),
    ],
)
def test_filters(spec, kept):
    records = record("alpha"), record("beta", rank=1, level="error"), record("gamma", rank=2, level="debug")
    assert [one.message for one in run(spec, *records)] == kept


def test_redact_reaches_nested_fields():
    (hidden,) = run(r"redact('hf_\w+')", record("key hf_a1", deep={"hf_b": ["x hf_c", 3]}))
    assert (hidden.message, hidden.fields) == ("key [redacted]", {"deep": {"[redacted]": ["x [redacted]", 3]}})


def test_a_broken_op_is_reported_once_and_skips_no_redaction(capsys):
    assert [one.message for one in run("broken | redact('secret')", record("secret"), record("b"))] == [
        "[redacted]",
        "b",
    ]
    said = capsys.readouterr().err
    assert said.count("log op Broken raised") == 1
    assert "secret" not in said


def test_sample_keeps_the_same_records_however_ranks_interleave():
    records = [record(rank=rank, seq=seq) for rank in range(4) for seq in range(1000)]

    def kept(seed, order):
        return {(one.rank, one.seq) for one in run(f"sample(0.1, seed={seed})", *order)}

    assert kept(7, records) == kept(7, random.Random(0).sample(records, len(records))) != kept(8, records)
    assert 330 < len(kept(7, records)) < 470


def test_rate_limit_counts_what_it_suppressed():
    kept = run("rate_limit(2)", *[record()] * 10, record(rank=1), record(time=101.0))
    assert [(one.rank, one.fields) for one in kept] == [(0, {}), (0, {}), (1, {}), (0, {"suppressed": 8})]


def test_dedupe_folds_the_same_line_of_many_ranks():
    kept = run("dedupe(1)", *(record("same", rank) for rank in range(100)), record("other"), record("same", time=102.0))
    assert [(one.message, one.fields) for one in kept] == [
        ("same", {"count": 100, "ranks": "0-99"}),
        ("other", {}),
        ("same", {}),
    ]


def test_a_part_of_an_added_field_that_json_cannot_hold_costs_only_itself():
    def configure(record):
        return dataclasses.replace(record, fields={"cfg": {"lr": 0.1, "dtype": object()}})

    (kept,) = Pipeline((configure,)).apply([Record(0.0, 0, "host", "info", 1, "m")])
    assert kept.fields == {"cfg": {"lr": 0.1}}


@pytest.mark.parametrize(("pattern", "text"), [("id={d}", "id={d}"), ("a{e<=}", "a{e<=}"), (r"x{2,}\{i}", "xxx{i}")])
def test_braces_mean_what_they_mean_to_re(pattern, text):
    assert parse(f"redact(r'{pattern}')").ops[0].hide(text) == "[redacted]"
