import json
import math
import re
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.lab import ROOT, eventually
from support.receiver import SECRET, SILENCE, TRICKLE, Receiver
from tracker.options import Options
from tracker.telling.notify import forms, notifier, receivers
from tracker.telling.notify.backlog import Backlog, News
from tracker.telling.notify.message import compose
from tracker.telling.notify.receivers import Undelivered
from tracker.telling.notify.subscription import EVENTS, USUAL_EVENTS, Subscription
from tracker_proto import limits

STARTED = {"id": "6f1c", "job": "", "command": "/usr/bin/python -u src/train.py", "time": 0}


def event(kind, text="", /, **facts):
    return {"time": 4000, "event": kind, "text": text, **facts}


def played(timed_events, wanted=USUAL_EVENTS):
    """Each message with its time, for a receiver that takes all."""
    backlog, sent = Backlog(frozenset(wanted)), []
    for at, one in [*timed_events, (1e9, None)]:
        while (now := backlog.due_at) < at:
            sent.append((now, backlog.take(now)))
            backlog.settle(now, is_delivered=True)
        if one:
            backlog.add(one, at)
    return sent


def test_a_failure_comes_with_what_was_done_about_it():
    failure, excluded, restarting = event("failure"), event("excluded"), event("restarting")
    sent = played([(0, failure), (0, excluded), (0, restarting), (1, event("formed")), (9, event("ended"))])
    assert [news for _, news in sent] == [News(failure, (excluded, restarting)), News(excluded), News(event("ended"))]


def test_a_restart_that_never_forms_ends_with_the_failure_that_led_to_it():
    *_, (_, last) = played([(0, failure := event("failure")), (0, event("restarting")), (600, event("ended"))])
    assert (last.event["event"], last.cause) == ("ended", failure)


def test_a_night_of_failures_is_a_few_messages_and_holds_back_nothing_else():
    storm = [(10.0 * number, event("failure", number=number)) for number in range(360)]
    sent = played(sorted([*storm, (2001, event("stall")), (3600, event("ended"))], key=lambda one: one[0]))
    assert len(sent) <= 11
    assert [round(at) for at, news in sent if news.event["event"] != "failure"] == [2001, 3600]
    assert sum(news.folded.get("failure", 0) + (news.event["event"] == "failure") for _, news in sent) == 360


def test_a_calm_hour_ends_a_storm():
    times = [0, 1, 2, 3, 4, 4000, 4001]
    assert [round(at) for at, _ in played([(at, event("warning")) for at in times])] == [0, 1, 2, 62, 4000, 4001]


@given(st.lists(st.tuples(st.floats(0, 200), st.sampled_from(["stall", "moving", "failure", "formed"])), max_size=150))
def test_every_wanted_event_is_accounted_for_once_and_no_message_is_out_of_date(steps):
    now, timed = 0, []
    for number, (gap, kind) in enumerate(steps):
        timed.append((now := now + gap, event(kind, number=number)))
    sent = [news for _, news in played(timed)]
    assert sum(1 + sum(news.folded.values()) for news in sent) == sum(kind != "formed" for _, kind in steps)
    assert (numbers := [news.event["number"] for news in sent]) == sorted(numbers)


def test_what_finds_no_room_or_is_not_delivered_is_counted_in_the_end():
    backlog = Backlog(frozenset(USUAL_EVENTS))
    backlog.add(event("stall"), 0)
    backlog.take(1)
    for _ in range(5 * limits.WAITING_NOTIFICATIONS):
        backlog.add(event("warning"), 1)
    backlog.settle(2, is_delivered=False)
    backlog.add(event("ended"), 3)
    last = backlog.take(3, is_last=True)
    assert (last.event["event"], last.folded) == ("ended", {"stall": 1, "warning": 5 * limits.WAITING_NOTIFICATIONS})
    backlog.settle(3, is_delivered=True)
    assert backlog.due_at == math.inf


def test_the_end_of_a_failed_job_names_its_cause():
    traceback = (
        'Traceback (most recent call last):\n  File "/a/train.py", line 9, in <module>\n  File "/a/data.py", line 3, '
        'in load\n  File "/v/site-packages/torch/x.py", line 1, in f\nKeyError: 1'
    )
    failure = event("failure", "First failure: rank 2 on n3: KeyError: 1\n  more", traceback=traceback, step=1200)
    stall = event("stall", "Stalled: rank 1")
    news = News(event("ended", "The job has failed"), (), failure, {"stall": 2, "failure": 1}, (stall, failure))
    assert compose(news, STARTED, False).plain.splitlines() == [
        "train.py (6f1c): The job has failed",
        "First failure: rank 2 on n3: KeyError: 1",
        "At data.py:3 in load, at step 1,200, after 1 h 6 min",
        "Also since the last message: stall (2), failure (1)",
        "  Stalled: rank 1",
        "More: tracker report 6f1c",
    ]


def test_a_warnings_own_step_is_not_confused_with_the_jobs():
    news = News(event("warning", "Warning: the loss is nan at step 4", step=6, kind="nan"))
    assert compose(news, STARTED, False).plain.splitlines()[1:] == ["The job is at step 6", "More: tracker logs 6f1c"]
    assert compose(News(event("warning", kind="network")), STARTED, False).plain.endswith("tracker report 6f1c")


MENTIONS = ["<!channel>", "<@U1>", "<@&1>", "<@!1>", "@everyone", "a@here", "<users/all>"]
HOSTILE = [*MENTIONS, "[a](b)", "<https://a|b>", "&", "`", "😀", "\x1b[2J", "\ud800"]


@given(st.lists(st.sampled_from([*HOSTILE, " ", "&" * 600, "😀" * 600]), max_size=12).map(" ".join))
def test_the_users_text_stays_text_and_fits(text):
    one = event("failure", f"First failure: {text}")
    message = compose(News(one, (one, one), one, {"failure": 3}, (one,) * 3), {**STARTED, "job": text[:256]}, False)
    sent = json.loads(json.dumps(forms.in_full(message)))
    for words in (sent["text"], sent["content"], message.plain):
        assert len(words.encode("utf-16-le")) <= 4000 and words.endswith("tracker report 6f1c")
        assert not re.search(r"@[\w&!]|<[!hu]|\x1b", words)
    assert not re.search("[<>]|&(?!amp;|lt;|gt;)", sent["text"])
    assert not re.search(r"[\[`<]", re.sub(r"\\.", "", sent["content"]))
    assert (sent["allowed_mentions"], sent["mrkdwn"]) == ({"parse": []}, False)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("2", 2),
        (" 0.25 ", 0.25),
        ("Thu, 01 Jan 1970 00:01:00 GMT", 50),
        ("9" * 400, 60),
        ("soon", 0),
        ("", 0),
        ("nan", 0),
    ],
)
def test_retry_after(header, seconds):
    assert receivers.seconds_of(header, now=10) == seconds


@pytest.mark.parametrize(("status", "may_pass"), [(302, False), (400, False), (404, False), (429, True), (503, True)])
def test_only_what_may_pass_is_tried_again_and_no_redirect_is_followed(status, may_pass):
    with Receiver((status, {"Location": "/elsewhere"})) as receiver, pytest.raises(Undelivered) as raised:
        url = receiver.url.replace("//", "//me:p%40ss@")
        receivers.for_url(url, "it").send(compose(News(event("stall")), STARTED, False))
    (request,) = receiver.requests
    assert (raised.value.may_pass, SECRET in str(raised.value)) == (may_pass, False)
    assert request.headers["Authorization"] == "Basic bWU6cEBzcw==" and "urllib" not in request.headers["User-Agent"]


DISCORD = "/api/webhooks/12/a-b_c"
FAILURE = compose(
    News(event("failure", "First failure: a_b", rank=1, traceback="deep", last_lines=["deep"], consequences=["deep"])),
    STARTED,
    False,
)


def sent_to(path):
    with Receiver() as receiver:
        receivers.for_url(f"http://{receiver.address}{path}", "it").send(FAILURE)
    return receiver.taken[0]


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("/services/T01/B02/abc", {"text", "mrkdwn"}),
        (f"{DISCORD}?thread_id=3", {"content", "allowed_mentions"}),
        (f"{DISCORD}/slack", {"text", "mrkdwn"}),
        ("/v1/spaces/AAA/messages?key=k&token=t", {"text"}),
        ("/workflows/1a/triggers/manual/paths/invoke?sig=s", {"type", "attachments"}),
        (f"/hooks/{'a1' * 13}", {"text", "mrkdwn"}),
    ],
)
def test_each_service_gets_the_keys_that_it_takes_and_none_the_traceback(path, keys):
    body = sent_to(path)
    assert body.keys() == keys and "First failure" in str(body) and "deep" not in str(body)


def test_a_webhook_of_the_users_own_gets_everything():
    assert sent_to("/alerts")["traceback"] == "deep"


def test_teams_gets_a_card_of_plain_lines():
    (attachment,) = sent_to("/powerautomate/automations/direct/workflows/1a/triggers/manual/paths/invoke")[
        "attachments"
    ]
    card = attachment["content"]
    assert (attachment["contentType"], card["type"]) == ("application/vnd.microsoft.card.adaptive", "AdaptiveCard")
    assert [block["inlines"][0]["text"] for block in card["body"]] == FAILURE.lines


@pytest.mark.parametrize(
    ("path", "seconds"), [(DISCORD, 2), ("/api/v6/webhooks/1/a", 2), ("/api/v10/webhooks/1/a", 60), ("/hook", 60)]
)
def test_only_discords_old_urls_ask_for_milliseconds(path, seconds):
    with Receiver((429, {"Retry-After": "2000"})) as receiver, pytest.raises(Undelivered) as raised:
        receivers.for_url(f"http://{receiver.address}{path}", "it").send(FAILURE)
    assert raised.value.retry_after == seconds


def test_a_wait_that_would_outlast_the_tracker_ends_in_a_last_attempt(monkeypatch):
    monkeypatch.setattr(notifier, "CLOSING_SECONDS", 20.5)
    monkeypatch.setattr(notifier, "_CLOSING_PAUSE", 20)
    asleep, sleep = threading.Event(), notifier._Delivery._sleep
    monkeypatch.setattr(notifier._Delivery, "_sleep", lambda *arguments: (asleep.set(), sleep(*arguments)))
    with Receiver((429, {"Retry-After": "2000"})) as receiver:
        sender = notifier.Notifier(Subscription.of(Options(1, notify=receiver.url)), lambda: STARTED)
        sender.tell(event("ended", phase="failed"))
        eventually(asleep.is_set)
        sender.close()
    assert receiver.events == ["ended"]


@pytest.mark.parametrize(("topics", "may_pass"), [("bad", True), ("good/bad", False)])
def test_apprise_is_not_tried_again_where_a_target_may_have_the_message(topics, may_pass):
    pytest.importorskip("apprise")
    with Receiver(then=lambda body: 200 if body["topic"] == "good" else 403) as receiver:
        sender = receivers.for_url(f"ntfy://{receiver.address}/{topics}?mode=private", "it")
        with pytest.raises(Undelivered) as raised:
            sender.send(FAILURE)
    assert (raised.value.may_pass, len(receiver.taken)) == (may_pass, not may_pass)


def test_a_command_gets_the_traceback_and_keeps_its_status_and_what_it_leaves_running(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    command = "cat > told; wait; (until [ -e go ]; do sleep 0.02; done; touch mailed) & exit 3"
    with pytest.raises(Undelivered, match="3"):
        receivers.Command(command).send(FAILURE)
    (tmp_path / "go").touch()
    eventually((tmp_path / "mailed").exists)
    assert json.loads((tmp_path / "told").read_text())["traceback"] == "deep"


def test_an_answer_that_trickles_in_has_a_deadline(monkeypatch):
    monkeypatch.setattr(receivers, "_ATTEMPT_SECONDS", 0.2)
    with Receiver(TRICKLE) as receiver, pytest.raises(Undelivered, match="does not end") as raised:
        receivers.send_in_time(receivers.for_url(receiver.url, "it"), compose(News(event("stall")), STARTED, False))
    assert raised.value.may_pass


def test_the_end_overtakes_a_slow_message_which_may_still_finish(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(notifier, "_UNHURRIED_SECONDS", 0)
    monkeypatch.setattr(notifier, "CLOSING_SECONDS", 20)
    monkeypatch.chdir(tmp_path)
    command = """
        if grep -q '"event": "ended"'; then touch ended; exit; fi
        touch begun; until [ -e ended ]; do sleep 0.02; done; sleep 0.3; touch paged"""
    with Receiver(SILENCE) as receiver:
        sender = notifier.Notifier(
            Subscription.of(Options(1, notify=receiver.url, notify_command=command)), lambda: STARTED
        )
        sender.tell(event("failure", phase="running"))
        eventually(lambda: receiver.requests and (tmp_path / "begun").exists())
        sender.tell(event("ended", phase="failed"))
        eventually(lambda: receiver.taken, seconds=20)
    sender.close()
    assert [(body["event"], body["folded"]) for body in receiver.taken] == [("ended", {"failure": 1})]
    assert (tmp_path / "paged").exists() and "cannot notify" not in capfd.readouterr().err


@pytest.mark.parametrize("between", [" ", ",", ", ", ";", "\r\n", "\n\n", "' '", '","'])
def test_urls_as_people_type_them(monkeypatch, between):
    urls = ["https://a.example/x?to=1,2", "HTTP://b.example/y"]
    monkeypatch.setenv("TRACKER_NOTIFY", f'\ufeff "{between.join([*urls, urls[0]])}"\r\n')
    assert Subscription.of(Options(1)).secrets == urls


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"notify": [""]}, "is empty"),
        ({"notify": f"a.example/{SECRET}"}, "is no URL"),
        ({"notify": f"https:///{SECRET}"}, "valid host"),
        ({"notify": f"https://a..b/{SECRET}"}, "valid host"),
        ({"notify": f"https://[a/{SECRET}"}, "valid host"),
        ({"notify": ["http://a", f"https://a:{SECRET}"]}, "URL 2 needs"),
        ({"notify": f"https://a/{SECRET} x"}, "holds a space"),
        ({"notify": f"htps://a/{SECRET}"}, "not http"),
        ({"notify": [f"http://a/{number}" for number in range(17)]}, "16 URLs at most"),
        ({"notify_command": " "}, "is empty"),
        ({"notify_on": "stall"}, "nobody to notify"),
        ({"notify_command": "cat", "notify_on": "stall,progress"}, "no event 'progress'"),
        ({"notify_command": "cat", "notify_on": ","}, "is empty"),
    ],
)
def test_a_mistake_is_named_and_the_url_is_not(flags, complaint):
    with pytest.raises(ValueError, match=complaint) as raised:
        Subscription.of(Options(1, **flags))
    assert SECRET not in str(raised.value)


def test_another_scheme_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ValueError, match=r"extra \[notify\]"):
        Subscription.of(Options(1, notify="ntfy://topic"))


def test_events_as_people_type_them():
    chosen = Subscription.of(Options(1, notify_command="cat", notify_on=" Stall; slowdown-over ENDED,")).events
    assert chosen == {"stall", "slowdown_over", "ended", "lost"}


def test_every_event_of_the_record_can_be_asked_for():
    recorded = set(re.findall(r'self\.(?:_add|end)\(\s*"(\w+)"', (ROOT / "tracker/telling/record.py").read_text()))
    assert {"failure", "ended"} <= recorded <= set(EVENTS)
