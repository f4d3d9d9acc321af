"""From a child's bytes to lines, and from records to the terminal."""

import json
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.agent.system.lines import LineSplitter
from tracker.logs import Record, render, saved
from tracker.logs.batch import Batch, RecentLines, Sender
from tracker.logs.record import from_json
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb


def split(*chunks, seconds_apart=0.0):
    splitter = LineSplitter()
    return [
        line for n, chunk in enumerate(chunks) for line in splitter.feed(chunk, n * seconds_apart)
    ] + splitter.finish()


@given(st.lists(st.text("aé雪 ", max_size=5)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 40))
def test_lines_do_not_depend_on_how_bytes_arrive(lines, end, size):
    data = "".join(line + end for line in lines).encode()
    assert split(*(data[start : start + size] for start in range(0, len(data), size))) == lines


def test_a_progress_bar_gives_one_frame_a_second_and_its_last():
    frames = [b"\r%d%%" % percent for percent in range(101)]
    assert split(*frames, b"\ndone", seconds_apart=1 / 32) == ["0%", "32%", "64%", "96%", "100%", "done"]


@given(st.lists(st.sampled_from([b"\\", b"udc", rb"\udcff", b"\xff", b"\xed\xb3\xbf", "雪".encode(), b"\xe9\x9b"])))
def test_invalid_bytes_read_as_pythons_own_escapes(pieces):
    assert split(*pieces, b"\n") == [b"".join(pieces).decode(errors="backslashreplace")]


def test_invalid_bytes_are_shown():
    assert split(b"\xff\n\xc3") == ["\\xff", "\\xc3"]


@given(st.lists(st.text("ab", max_size=25), max_size=4), st.integers(1, 10))
def test_a_line_past_the_limit_is_broken_and_nothing_of_it_is_lost(lines, size):
    data = "".join(f"{line}\n" for line in lines).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "LOG_LINE_CHARS", 10)
        parts = split(*(data[start : start + size] for start in range(0, len(data), size)))
    assert "".join(parts) == "".join(lines) and all(len(part) <= 10 for part in parts)
    assert all(line in parts for line in lines if len(line) < 10)


@pytest.mark.parametrize(
    "line",
    [
        "id=1 text=first\rsecond",
        "1,2,3\r4,5,6\r7,8,9",
        "\r".join(f"{row},cat,0.{row}" for row in range(9)),
        "id=1 acc=50%\rid=2 acc=60%\rid=3 acc=70%",
        "loading…\rdone",
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_text_before_a_return_is_kept(line, size):
    data = f"{line}\n".encode()
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert split(*chunks) == [line]
    assert all(text in "\r".join(split(*chunks, seconds_apart=0.7)) for text in line.split("\r"))


@pytest.mark.parametrize("frame", ["\rfile-{0}x{0}", "step {} loss 0.{}\r", "{}/100\r", "{}% [{}s]\r"])
def test_a_bar_that_redraws_itself_is_thinned(frame):
    frames = [frame.format(number, number).encode() for number in range(100)]
    assert split(*frames, b"\n")[-1:] == [frames[-1].decode().strip()]
    assert len(split(*frames, b"\n", seconds_apart=0.03)) <= 4


def test_a_line_that_only_begins_with_a_return_is_no_bar():
    assert split(b"\rWARNING: NaN in batch 5\rresult 0.93\n") == ["WARNING: NaN in batch 5\rresult 0.93"]


def test_text_before_a_bar_is_kept():
    assert split(b"result: ok", b"\r1%", b"\r2%", b"\r3%", b"\r4%\n") == ["result: ok\r4%"]


@given(st.text() | st.text("\n\r\x1b[2Jm\x08\x85\u2028\u202e rank0]"))
def test_no_message_can_act_on_the_terminal_or_forge_a_line(message):
    record = Record(0.0, 7, "host", "info", 1, message, {"note": message})
    text = render.as_text([record])
    assert all(re.match(r"\d\d:\d\d:\d\d\.000 \[rank 7 host\] ", line) for line in text.splitlines())
    assert {char for char in text if unicodedata.category(char) == "Cc" or char == "\u202e"} <= {"\n", "\t"}
    assert from_json(render.json_line(record)) == record
    assert len(render.as_json([record]).splitlines()) == 1


def test_a_line_that_torch_has_tagged_with_the_same_rank_has_one_tag():
    messages = ["[rank1]: Traceback", "[rank1]:   File", "[rank1]:[W1231] odd", "[rank0]: of its role", "a [rank1]: b"]
    sent = pb.LogBatch(messages=messages, times=[0] * 5, levels=b"\1" * 5)
    batch = Batch(sent, Sender("id", range(1, 2), "host"), {})
    shown = [line.partition(" [rank 1 host] ")[2] for line in render.as_text(batch).splitlines()]
    assert shown == ["Traceback", "  File", "[W1231] odd", *messages[3:]]
    assert [json.loads(line)["message"] for line in render.as_json(batch).splitlines()] == messages


MESSAGES = st.text("a é", max_size=3) | st.text("a\n\x1b\x7f\u202e", max_size=1)


@given(
    st.lists(st.tuples(MESSAGES, st.sampled_from([0, 0.0004, 0.0015, 1.5]), st.integers(0, 1)), max_size=6),
    st.booleans(),
)
def test_a_batch_reads_and_prints_as_its_records_do(lines, has_warning):
    levels = [2 if has_warning and not n else 1 for n in range(len(lines))]
    messages, times, seats = zip(*lines, strict=True) if lines else ((), (), ())
    sent = pb.LogBatch(messages=messages, times=times, seats=seats, levels=bytes(levels))
    counts = {1: 10}
    batch = Batch(sent, Sender("id", range(4, 6), "host"), counts)
    expected = [
        Record(
            time, 4 + seat, "host", {1: "info", 2: "warning"}[levels[n]], 10 * seat + seats[: n + 1].count(seat), text
        )
        for n, (text, time, seat) in enumerate(lines)
    ]
    assert render.as_text(batch) == render.as_text(expected)
    assert list(batch) == expected
    assert (counts.get(0, 0), counts[1]) == (seats.count(0), 10 + seats.count(1))
    assert batch.last(2) == {4 + seat: [n for n, one in enumerate(seats) if one == seat][-2:] for seat in seats}
    history = RecentLines(limits.LOG_HISTORY_CHARS)
    history.add(batch)
    assert history.since(1) == (expected[1:], len(lines))


def test_the_history_is_bounded_and_keeps_the_latest():
    history = RecentLines(limits.LOG_HISTORY_CHARS)
    for batch in range(300):
        history.add([Record(0.0, 0, "host", "info", batch * 100 + n, "x" * 1000) for n in range(100)])
    records, end = history.since(0)
    assert (end, records[-1].seq) == (30_000, 29_999)
    assert 1000 * len(records) <= limits.LOG_HISTORY_CHARS


def test_a_saved_log_opens_as_people_save_it_and_a_torn_line_costs_only_itself(tmp_path):
    line = json.dumps(
        {"time": 1, "rank": 0, "host": "h", "level": "info", "seq": 1, "message": "é", "fields": {}, "new": 1}
    )
    path, said = tmp_path / "log", []
    path.write_bytes(f"\ufeff{line}\r\n\r\n{line[:20]}\r\n  {line}".encode())
    assert [record.message for page in saved.read(str(path), False, said.append) for record in page] == ["é", "é"]
    assert said == [f"skipped line 3 of {path}, which is not a log record"]
    path.write_text(line, "utf-16")
    with pytest.raises(ValueError, match="expected JSON lines in UTF-8"):
        list(saved.read(str(path), False, said.append))
