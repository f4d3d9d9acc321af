"""Plays a script against the core. Each command starts with `>`, and what the core does follows, indented.

> rules world_size=2 max_restarts=1     starts a job
> a joins task_id=0 rank=1              also: a rejoins, a drops, a leaves, a logs
> kid attaches launcher=a rank=1
> a exits cause=boom                    also: a enters, a calls; the words set the message's fields
> wait 3                                also: pause 3, stop, status, restart (from the journal)
"""

import shlex

from tracker.core import events, queries, recovery
from tracker.core.rules import Rules
from tracker_proto.errors import ProtocolError
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.reports import describe_progress, describe_round, error_of, error_of_problem

_BYTES = ("value", "expected")
_LISTS = ("keys", "hosts", "sort_by")
_TEXTS = ("task_id", "machine", "cause", "name", "op", "kind", "role", "launcher")


def play(script):
    stage, lines = _Stage(), []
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
    return text if key in _TEXTS else float(text) if "." in text else int(text)


class _Stage:
    def perform(self, words):
        fields = {key: _value(key, text) for key, _, text in (word.partition("=") for word in words if "=" in word)}
        match [word for word in words if "=" not in word]:
            case ["rules"]:
                self.rules = Rules(**{"min_workers": fields["world_size"], **fields})
                self.now, self.journal, self.joins = 1000.0, {}, {}
                return self._start()
            case ["restart"]:
                return self._start()
            case ["wait", seconds]:
                self.now += float(seconds)
                return self._handle(events.Tick())
            case ["pause", seconds]:
                self.now += float(seconds)
                return self._handle(events.Paused(float(seconds)))
            case ["stop"]:
                return self._handle(events.Stop("by the operator"))
            case ["status"]:
                return [f"{self.job.phase.value}: {', '.join(worker.state for worker in queries.workers(self.job))}"]
            case [who, verb]:
                return self._handle(self._event(who, verb, fields))

    def _start(self):
        self.job = recovery.restore(self.rules, self.journal, self.now)
        return self._handle(events.Tick())

    def _event(self, who, verb, fields):
        if verb == "attaches":
            fields = {"role": "CHILD", "ticket": seat_ticket(fields["launcher"], fields["rank"])}
        if verb in ("joins", "attaches"):
            self.joins[who] = pb.Join(**{"incarnation": who, "seats": 1, "machine": f"host-{who}", **fields})
        if verb in ("joins", "attaches", "rejoins"):
            return events.Joined(pb.Join.FromString(self.joins[who].SerializeToString()), "net")
        if verb == "logs":
            return events.Logged(who, {fields["rank"]: fields["last_lines"]})
        if verb == "drops":
            return events.Dropped(who)
        kind = {"leaves": "leave", "exits": "exit", "enters": "enter", "calls": "call"}[verb]
        return events.Received(who, pb.Up(**{kind: fields}))

    def _handle(self, event):
        try:
            step = self.job.handle(event, self.now)
        except ProtocolError as error:
            return [f"out of order: {error}"]
        merged = self.journal | {key: encode and encode() for key, encode in step.changes.items()}
        self.journal = {key: value for key, value in merged.items() if value is not None}
        return list(filter(None, map(self._describe, [*step.sends, *step.notices])))

    def _describe(self, effect):
        match effect:
            case events.Send(members, message) if not message.HasField("progress"):
                if message.HasField("assignment"):
                    self.joins[members[0]].generation = message.assignment.generation
                return f"to {', '.join(members)}: {_words(message)}"
            case events.Forming(progress):
                return f"forming: {describe_progress(progress)}"
            case events.Stalled(open_round):
                return f"stalled: {describe_round(open_round)}"
            case events.Ended(ending):
                return f"ended: {ending.WhichOneof('kind')}"
            case events.Drained():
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
    if kind == "round":
        return f"{body.what} is over {list(body.values) or ''}".strip()
    if kind == "reply":
        return f"reply {body.id}: {body.value or body.number or 'ok'}"
    restarting = "(restarting) " if kind == "failure" and body.restarting else ""
    return f"{restarting}{error_of(message) or kind}"
