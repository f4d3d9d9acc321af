"""Plays a script against the core. Each command starts with `>`, and what the core does follows, indented.

> rules world_size=2 max_restarts=1     starts a job
> a joins task_id=0 rank=1              also: a rejoins, a drops, a leaves, a logs
> kid attaches launcher=a rank=1
> a exits cause=boom                    also: a enters, a calls; the words set the message's fields
> launchers seats=2                     launchers a, b, … join, and answer every look until `a freezes`
> launchers sidecars=1                the same, and the last is a sidecar
> ranks 0-1,3 waiting op=all_reduce     also: moving, outside, silent, stopped, debugged
> ranks 0-1 rest                        they stay where they are, and the signs that they showed cease
> a departs cause=SIGTERM               also: a asks (for grace), a declines, a prepares
> operator exclude=host-a               also: operator restarts
> wait 3                                also: pause 3, stop, status, restart (from the journal)
"""

import math
import shlex

from tracker.core import queries, recovery
from tracker.core.blame import causes
from tracker.core.model import events, notices
from tracker.core.model.decisions import Action
from tracker.core.model.rules import Rules
from tracker.telling.describe import describe
from tracker_proto.errors import ProtocolError
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.reports import (
    describe_progress,
    describe_round,
    describe_stall,
    describe_wind_down,
    error_of,
    error_of_problem,
)
from worker._watch.state import Sign

_PROCESSES = {"silent": "UNRESPONSIVE", "stopped": "STOPPED", "debugged": "DEBUGGED"}
_SPINS = (Sign.CPU, Sign.SPIN, Sign.RAN)
_SIGNS = {
    "moving": tuple(Sign),
    "busy": (*_SPINS, Sign.NEW_STACK),
    "spins": _SPINS,
    "prints": (Sign.OUTPUT,),
    "loops": (Sign.LOOP, Sign.RAN),
    "calls": (Sign.TRAFFIC, Sign.RAN),
    "advances": (Sign.ADVANCED,),
}
_BYTES = ("value", "expected")
_LISTS = ("keys", "hosts", "sort_by", "members", "counted_groups", "sends_to", "receives_from")
_OF_A_WAIT = {field.name for field in pb.Wait.DESCRIPTOR.fields}
_TEXTS = (
    "task_id",
    "machine",
    "cause",
    "name",
    "op",
    "kind",
    "role",
    "role_name",
    "launcher",
    "group",
    "where",
    "raising",
    "shape",
    "own_machine",
    "exclude",
    "previous",
    "traceback",
    "last_line",
    "lock_file",
    "failed_in",
    "recorder_variable",
)


def play(script):
    stage, lines = Stage(), []
    for line in script.splitlines():
        if not line.startswith(" "):
            lines.append(line)
        if line.startswith(">"):
            lines += [f"    {part}" for said in stage.perform(shlex.split(line[1:])) for part in said.splitlines()]
    return "\n".join(lines) + "\n"


def _value(key, text):
    if key == "last_lines":
        return [pb.Line(text=line) for line in text.split(",")]
    if key == "labels":
        return dict([text.split(":")])
    if key in _BYTES or key in _LISTS:
        return text.encode() if key in _BYTES else tuple(text.split(","))
    return text if key in _TEXTS else float(text) if "." in text or text == "inf" else int(text)


def _ranks(text):
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return [rank for span in spans for rank in range(span[0], span[-1] + 1)]


class Stage:
    def perform(self, words):
        fields = {key: _value(key, text) for key, _, text in (word.partition("=") for word in words if "=" in word)}
        match [word for word in words if "=" not in word]:
            case ["rules"]:
                self.rules = Rules(**{"min_workers": fields["world_size"], "preflight": "off", **fields})
                self.now, self.journal, self.joins = 1000.0, {}, {}
                self.seen = {}
                return self._start()
            case ["restart"]:
                return self._start()
            case ["wait", seconds]:
                return self._wait(float(seconds))
            case ["launchers"]:
                return self._form_launchers(**fields)
            case ["ranks", ranks, "rest"]:
                return self._rest(ranks)
            case [("rank" | "ranks"), ranks, state]:
                return self._see(ranks, state, fields)
            case [who, "freezes"]:
                self.seen.pop(who)
                return []
            case ["pause", seconds]:
                self.now += float(seconds)
                return self.handle(events.Paused(float(seconds)))
            case ["stop"]:
                return self.handle(events.Stop("by the operator"))
            case ["operator", *restarts]:
                event = events.Intervened(pb.Intervention(**({"restart": {}} if restarts else fields)), "here")
                decision = queries.decision(self.job, event)
                return [f"refused: {decision.why}"] if decision.action is Action.REFUSE else self.handle(event)
            case ["status"]:
                return [f"{self.job.phase.value}: {', '.join(worker.state for worker in queries.workers(self.job))}"]
            case [who, verb]:
                return self.handle(self._event(who, verb, fields))

    def _start(self):
        self.job = recovery.restore(self.rules, self.journal, self.now)
        return self.handle(events.Tick())

    def _wait(self, seconds):
        """In small steps while there are watchers, which answer a look at once."""
        said, end = [], self.now + seconds
        while self.now < end:
            self.now = min(self.now + 0.05, end) if self.seen else end
            said += self.handle(events.Tick())
        return said

    def _form_launchers(self, seats=1, sidecars=0):
        self.seats = seats
        names = "abcdefgh"[: self.rules.world_size // seats]
        for who in names:
            self.seen[who] = {}
            serves = who in names[len(names) - sidecars :]
            role = {"role_name": "server" if serves else "trainer", "is_sidecar": serves} if sidecars else {}
            self.handle(self._event(who, "joins", {"role": "LAUNCHER", "seats": seats, **role}))
        return self._see(f"0-{self.rules.world_size - 1}", "moving", {})

    def _see(self, ranks, state, fields):
        """Unless it `spins=1` in place, is `busy=1` or `prints=1`, a rank has been idle and silent all along.

        `stood` and `waited` say for how many seconds that has been so already.
        """
        wait = {key: fields.pop(key) for key in _OF_A_WAIT & fields.keys()}
        wait |= {key: list(map(int, wait[key])) for key in ("sends_to", "receives_from") if key in wait}
        wait["members"] = [{"start": rank, "stop": rank + 1} for rank in map(int, wait.get("members", ()))]
        counts = {wait.get("group", "world"): fields.pop("count", wait.get("number", 9))}
        raised = {"cause": fields.pop("raising", ""), "is_uncaught": fields.pop("uncaught", 0)}
        shown = {sign for word, signs in _SIGNS.items() if fields.pop(word, word == state) for sign in signs}
        said, since = [], self.now - 0.001
        stood_since, began = since - fields.pop("stood", 0), since - fields.pop("waited", 0)
        for who, seat in self._seats_of(ranks):
            process = _PROCESSES.get(state, "RUNNING")
            activity = pb.Activity(
                seat=seat, process=process, wait=wait, raised=raised, pid=1, is_readable=True, **fields
            )
            causes.classify_raised(activity.raised)
            activity.counts.update({group: number for group, number in counts.items() if number})
            self.seen[who][seat] = activity, dict.fromkeys(set(Sign) - shown, stood_since), began
            said += self._tell(who, seat)
        return said

    def _rest(self, ranks):
        said = []
        for who, seat in self._seats_of(ranks):
            activity, last, since = self.seen[who][seat]
            self.seen[who][seat] = activity, dict.fromkeys(Sign, self.now) | last, since
            said += self._tell(who, seat)
        return said

    def _seats_of(self, ranks):
        return [("abcdefgh"[rank // self.seats], rank % self.seats) for rank in _ranks(ranks)]

    def _tell(self, who, seat):
        return self.handle(events.Received(who, pb.Up(seen=pb.Seen(seats=[self._aged(who, seat)]))))

    def _aged(self, who, seat):
        activity, last, since = self.seen[who][seat]
        activity.ages.update({sign.value: self.now - at for sign, at in last.items()})
        activity.raised.age = activity.wait.age = self.now - since
        return activity

    def _answer(self, send):
        for who in filter(self.seen.get, send.members):
            seen = pb.Seen(request=send.message.look.request, seats=[self._aged(who, seat) for seat in self.seen[who]])
            yield from self.handle(events.Received(who, pb.Up(seen=seen)))

    def _event(self, who, verb, fields):
        if verb == "attaches":
            fields = {"role": "CHILD", "ticket": seat_ticket(fields["launcher"], fields["rank"])}
        if verb in ("joins", "attaches"):
            self.joins[who] = pb.Join(**{"incarnation": who, "seats": 1, "machine": f"host-{who}", **fields})
        if verb in ("joins", "attaches", "rejoins"):
            origin = "afar" if self.rules.own_machine else "127.0.0.1"
            return events.Joined(pb.Join.FromString(self.joins[who].SerializeToString()), origin)
        if verb == "logs":
            return events.Logged(who, {fields["rank"]: fields["last_lines"]})
        if verb == "prepares":
            seconds, join = fields.pop("seconds", 6), {"role": "LAUNCHER", "seats": 1, "machine": f"host-{who}"}
            return events.Prepared(pb.Join(incarnation=who, **join | fields), "127.0.0.1", seconds)
        if verb == "declines":
            return events.Declined(
                pb.Join(incarnation=who, machine=f"host-{who}", **fields), pb.Exit(cause="its health check failed")
            )
        if verb == "drops":
            return events.Dropped(who)
        kind = {
            "leaves": "leave",
            "exits": "exit",
            "enters": "enter",
            "calls": "call",
            "departs": "depart",
            "asks": "ask_grace",
        }[verb]
        message = pb.Up(**{kind: fields})
        if kind == "exit":
            causes.classify(message.exit, [line.text for line in message.exit.last_lines])
        return events.Received(who, message)

    def handle(self, event):
        try:
            step = self.job.handle(event, self.now)
        except ProtocolError as error:
            return [f"out of order: {error}"]
        merged = self.journal | {key: encode and encode() for key, encode in step.changes.items()}
        self.journal = {key: value for key, value in merged.items() if value is not None}
        looks = [send for send in step.sends if send.message.HasField("look")]
        effects = [send for send in step.sends if send not in looks] + step.notices
        return [*filter(None, map(self._describe, effects)), *(said for look in looks for said in self._answer(look))]

    def _describe(self, effect):
        match effect:
            case events.Send(members, message) if message.WhichOneof("kind") != "progress":
                if message.HasField("assignment"):
                    self.joins[members[0]].generation = message.assignment.generation
                return f"to {', '.join(members)}: {_words(message)}"
            case notices.Forming(progress):
                return f"forming: {describe_progress(progress)}"
            case notices.RoundOverdue(open_round):
                return f"stalled: {describe_round(open_round)}"
            case notices.Stalled(stall) | notices.Waiting(stall):
                return describe_stall(stall)
            case notices.Moving(seconds):
                return f"moving again after {seconds:.0f} s"
            case (
                notices.Restarting()
                | notices.Recovered()
                | notices.Straggling()
                | notices.SlowedDown()
                | notices.SlowdownOver()
                | notices.Warned()
            ):
                return describe(effect, math.inf).text
            case notices.Excluded(host, why):
                return f"excluded {host}: {why}"
            case notices.NotGrowing(why):
                return f"not growing: {why}"
            case notices.WoundDown(in_time, late, grace) if in_time or late:
                return describe_wind_down(in_time, late, grace)
            case notices.Ended(ending):
                return f"ended: {ending.WhichOneof('kind')}"
            case notices.Drained():
                return "the tracker may exit"
        return None


def _words(message):
    kind = message.WhichOneof("kind")
    body = getattr(message, kind)
    if kind == "assignment":
        local = f"local {body.local_rank} of {body.local_world_size}"
        return f"rank {body.rank} of {body.world_size}, {local}, node {body.node_rank}, generation {body.generation}"
    if kind in ("round", "reply") and body.HasField("problem"):
        error = error_of_problem(body.problem)
        return f"{type(error).__name__}: {error}"
    if kind in ("wind_down", "grace"):
        return f"{kind}: {body}"
    if kind == "round":
        return f"{body.what} is over {list(body.values) or ''}".strip()
    if kind == "reply":
        return f"reply {body.id}: {body.value or body.number or 'ok'}"
    restarting = "(restarting) " if kind == "failure" and body.restarting else ""
    return f"{restarting}{error_of(message) or kind}"
