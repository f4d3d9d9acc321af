import json
import logging
import os
import pty
import subprocess
import threading

import numpy
import pytest

import worker
from support.lab import HOST, PATIENCE, eventually, form, together
from support.proxy import Proxy
from tracker_proto import limits
from worker import bootstrap, flush_logs, log_tracker


@pytest.fixture
def records(embed):
    tracker = embed(1)
    bootstrap(**tracker.worker_args())
    return lambda: flush_logs() and tracker.records


def test_multi_line_messages_stay_whole_ordered_and_tagged(lab):
    def work(index):
        with bootstrap(address_file=lab.address_file):
            for n in range(1000):
                log_tracker(f"{n} a\n{n} b")

    tracker = lab.serve(8)
    together(range(8), work)
    lines = tracker.ends().messages
    assert len(lines) == len(tracker.out.splitlines()) == 16_000
    assert [rank for rank, _ in lines[::2]] == [rank for rank, _ in lines[1::2]]
    for rank in range(8):
        assert [text for who, text in lines if who == rank] == [f"{n} {part}" for n in range(1000) for part in "ab"]


def test_a_flood_of_lines_arrives_once_and_in_order_through_a_proxy_that_keeps_cutting(lab):
    tracker = lab.serve(3, "--resume-timeout", 30)
    with Proxy(lab.port, cut_after_bytes=400_000) as proxy:
        code = f"with bootstrap('{proxy.address}'):\n    for n in range(125_000): log_tracker(n)"
        workers = lab.workers(3, code)
        tracker.ends(seconds=110)
    expected = [0] * 3
    for rank, text in tracker.messages:
        assert text == str(expected[rank])
        expected[rank] += 1
    assert expected == [125_000] * 3
    assert proxy.cuts >= 9
    assert not any("[rank" in one.ends().err for one in workers)


def test_a_batch_whose_acknowledgement_was_lost_is_written_once(embed):
    seen = []
    tracker = embed(1, on_log=lambda record: (seen.append(record.message), proxy.cut()))
    with Proxy(tracker.port) as proxy, bootstrap(**{**tracker.worker_args(), "address": proxy.address}):
        for message in "abc":
            log_tracker(message)
            assert flush_logs()
    assert (seen, proxy.cuts >= 3) == (["a", "b", "c"], True)


def test_a_lone_line_is_sent_without_a_flush(embed):
    tracker = embed(1)
    with bootstrap(**tracker.worker_args()):
        log_tracker("alone")
        assert eventually(lambda: tracker.records)[0].message == "alone"


def test_any_message_is_safe(records):
    class Hostile:
        def __str__(self):
            raise RuntimeError

    for message in (b"\xffbytes", "lone \ud800", [1], Hostile(), "x" * (limits.LOG_LINE_CHARS + 5)):
        log_tracker(message)
    assert [record.message[-45:].lstrip("x") for record in records()] == [
        "\\xffbytes",
        "lone \\ud800",
        "[1]",
        "<Hostile whose str() raised RuntimeError>",
        "… [5 characters cut]",
    ]


def test_fields_keep_json_types_and_warn_once_of_the_rest(records, capsys):
    for _ in range(2):
        log_tracker(
            "m", level="WARNING", deep={"a": [1, None]}, loss=numpy.float32(0.5), step=numpy.int64(3), odd=object()
        )
    assert [(record.level, record.seq) for record in records()] == [("warning", 1), ("warning", 2)]
    assert json.dumps(records()[0].fields) == '{"deep": {"a": [1, null]}, "loss": 0.5, "step": 3}'
    assert capsys.readouterr().err.count("dropped log field 'odd'") == 1


def test_the_handler_carries_level_name_and_exception(records):
    logger = logging.Logger("trainer")
    logger.addHandler(worker.TrackerHandler())
    logger.error("step %d", 3, exc_info=KeyError("boom"))
    logger.name = "grpc._channel"
    logger.error("would loop")
    assert [(r.level, r.fields, r.message) for r in records()] == [
        ("error", {"logger": "trainer"}, "step 3\nKeyError: 'boom'")
    ]


def test_many_threads_lose_nothing(records):
    together(range(8), lambda thread: [log_tracker(n, thread=thread) for n in range(500)])
    for thread in range(8):
        assert [int(one.message) for one in records() if one.fields["thread"] == thread] == list(range(500))


def test_without_a_group_lines_go_to_stderr(capsys):
    log_tracker("nowhere else")
    assert capsys.readouterr().err == "nowhere else\n"


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise KeyError", 1)])
def test_the_last_lines_arrive(lab, embed, ending, status):
    tracker = embed(1, address_file=lab.address_file)
    lab.worker(f"bootstrap()\nfor n in range(5000): log_tracker(n)\n{ending}")
    assert (bool(tracker.done.exception(PATIENCE)), len(tracker.records)) == (status, 5000)


def test_a_forked_child_logs_locally_and_never_leaves_for_its_parent(lab, embed):
    tracker = embed(1, address_file=lab.address_file)
    parent = lab.worker("""
        import warnings; warnings.simplefilter("ignore")
        with bootstrap() as group:
            for n in range(10):
                log_tracker(f"parent {n}")
                if not os.fork():
                    log_tracker("child")
                    try: group.barrier()
                    except worker.TrackerError: sys.exit(0)
                    os._exit(9)
                assert os.wait()[1] == 0
            group.barrier()
        """)
    assert parent.ends().err == "child\n" * 10
    tracker.done.result(PATIENCE)
    assert [record.message for record in tracker.records] == [f"parent {n}" for n in range(10)]


def test_a_stalled_sink_slows_the_logger_but_not_barriers_or_failure_notices(embed):
    flowing, sent = threading.Event(), []
    tracker = embed(2, on_log=lambda record: flowing.wait())
    groups = form(tracker, 2, lambda rank: {"rank": rank})

    def flood():
        for _ in range(1000):
            sent.append(groups[0]._link.outbox.put("x" * 60_000, 1, ""))

    (flooder := threading.Thread(target=flood, daemon=True)).start()
    try:
        eventually(lambda: groups[0]._link.outbox.is_full)
        assert together(groups, lambda group: group.allgather(1)) == [[1, 1]] * 2
        groups[1]._report(KeyError())
        with pytest.raises(worker.PeerFailed):
            groups[0].barrier()
        assert len(sent) * 60_000 < 1.3 * limits.LOG_QUEUE_CHARS
    finally:
        flowing.set()
    flooder.join(PATIENCE)


def test_a_closed_pipe_and_a_full_disk_are_each_reported_once(lab):
    tracker = lab.serve(1, "--log-file", "/dev/full", stdout=subprocess.PIPE)
    tracker.popen.stdout.close()
    lab.worker("with bootstrap():\n    for n in range(5): log_tracker(n); flush_logs()").ends()
    assert (tracker.ends().err.count("Broken pipe"), tracker.err.count("No space left")) == (1, 1)


@pytest.mark.parametrize("no_color", [None, "1"])
def test_ranks_have_colours_on_a_terminal(lab, no_color):
    screen, terminal = pty.openpty()
    tracker = lab.serve(1, stdout=terminal, env={"NO_COLOR": no_color, "TERM": "xterm"})
    lab.worker()
    tracker.ends()
    assert (b"\x1b[36m[rank 0" in os.read(screen, 1000)) == (not no_color)


def test_what_is_redacted_is_hidden_everywhere(lab):
    flags = "--log-pipeline", r"redact('hf_\w+')", "--log-file", "log", "--log-format", "json", "--linger", "forever"
    tracker = lab.serve(1, *flags)
    lab.worker("with bootstrap():\n    log_tracker('hf_secret', key='hf_secret'); raise KeyError('hf_secret')").ends(1)
    tracker.expect("the job has failed")
    saved = (lab.folder / "log").read_text()
    for text in (tracker.out, tracker.err, saved, lab.ask("logs").ends().out, str(lab.status())):
        assert "[redacted]" in text
        assert "hf_secret" not in text
    assert saved == tracker.out
    assert list(json.loads(saved)) == ["time", "rank", "host", "level", "seq", "message", "fields"]


def test_logs_reads_the_history_follows_and_reads_a_saved_file(lab):
    (lab.folder / "mine.py").write_text(
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Shout:\n"
        "    def __call__(self, record): return dataclasses.replace(record, message=record.message.upper())\n"
    )
    tracker = lab.serve(2, "--log-file", "log", "--log-ops", "mine", "--log-pipeline", "shout")
    lab.workers(2, "with bootstrap():\n    log_tracker('before'); until('go'); log_tracker('after')")
    eventually(lambda: len(tracker.messages) == 2)
    assert lab.ask("logs", "--rank", 1).ends().messages == [(1, "BEFORE")]
    follower = lab.ask("logs", "--follow", "--rank", 0)
    follower.expect("BEFORE")
    lab.touch()
    assert follower.ends().messages == [(0, "BEFORE"), (0, "AFTER")]
    folded = lab.tracker("logs", "--file", "log", "--pipeline", "grep('AFT') | dedupe(60)").ends()
    assert folded.out.endswith(f" {HOST}] AFTER count=2 ranks=0-1\n")


def test_a_frozen_reader_does_not_slow_the_job(lab):
    tracker = lab.serve(1)
    lab.worker(
        "with bootstrap():\n    log_tracker('first'); until('go')\n    for n in range(40_000): log_tracker('x' * 1000)"
    )
    reader = lab.ask("logs", "--follow")
    reader.expect("first")
    reader.signal(19)
    lab.touch()
    assert len(tracker.ends().messages) == 40_001


def test_a_torn_line_in_the_log_file_does_not_spoil_the_next(lab):
    (lab.folder / "log").write_text('{"time": 1')
    lab.run(1, "print('next')", "--log-file", "log").ends()
    assert lab.tracker("logs", "--file", "log").ends().messages == [(0, "next")]


def test_the_handler_does_not_loop_through_on_log(embed):
    logger, seen = logging.Logger("app"), []
    logger.addHandler(worker.TrackerHandler())
    tracker = embed(1, on_log=lambda record: (seen.append(record.message), logger.warning(record.message)))
    with bootstrap(**tracker.worker_args()):
        logger.warning("once")
        flush_logs()
    assert seen == ["once"]


def test_a_part_of_a_field_that_json_cannot_hold_costs_only_itself(records):
    log_tracker("m", cfg={"lr": 0.1, "dtype": object(), (1, 2): 3, "shape": [1, object(), 3]})
    assert records()[0].fields == {"cfg": {"lr": 0.1, "shape": [1, None, 3]}}


@pytest.mark.parametrize("letter", "x雪")
def test_a_long_field_is_kept_whole_up_to_the_limit(records, letter):
    log_tracker("m", kept=letter * 70_000, dropped=letter * limits.LOG_FIELDS_CHARS)
    assert records()[0].fields == {"kept": letter * 70_000}
