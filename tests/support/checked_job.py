"""A job's core with launchers that answer its checks over a network that the test describes."""

import heapq
import itertools
import time

from tracker.core import recovery
from tracker.core.model.events import Joined, Received
from tracker.core.model.notices import Formed, Warned
from tracker.core.model.rules import Rules
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.preflight_pb2 import Check, Checked, Dialled, Endpoint, Fact, Facts, Listening

_LAG, _TICK = 0.001, 0.05
_SLOW = (Dialled.NO_ANSWER, Dialled.LARGE_LOST)


def address_of(host):
    return f"10.{host >> 16}.{host >> 8 & 255}.{host & 255}"


def facts(program="train.py", role="default", **files):
    listed = [Fact(kind=Fact.FILE, name=f"{name}.py", value=value) for name, value in files.items()]
    return Facts(role=role, program=program, facts=listed)


def answers_to(check, host, endpoints, own_facts, outcome_of):
    """What launcher number `host` sends, each with the seconds that it takes. Its secret is its number."""

    def answer(after=0.0, **kind):
        return after, Checked(request=check.request, **kind).SerializeToString()

    if check.HasField("opening"):
        endpoints = [*endpoints, *[Endpoint(use=Endpoint.MASTER)] * check.opening.leads]
        yield answer(listening=Listening(secret=b"%d" % host, endpoints=endpoints if check.opening.listens else []))
        if check.opening.is_before_start:
            yield answer(facts=own_facts)
    elif check.HasField("dials"):
        dialled = Dialled(round=check.dials.round)
        for peer in check.dials.peers:
            for place, endpoint in enumerate(peer.listening.endpoints):
                if (outcome := outcome_of(host, int(peer.listening.secret), endpoint)) != Dialled.REACHED:
                    dialled.misses.add(peer=peer.number, endpoint=place, outcome=outcome)
        yield answer(check.dials.seconds * any(miss.outcome in _SLOW for miss in dialled.misses), dialled=dialled)


class CheckedJob:
    """Host n is called `nN`, and has one seat."""

    def __init__(self, size, **rules):
        self.job = recovery.restore(Rules(size, **{"min_workers": size, **rules}), None, 0.0)
        self.now = 0.0
        self.outcome = lambda source, target, endpoint: Dialled.REACHED
        self.facts = lambda host: facts(train="same")
        self.endpoints = lambda host: [
            Endpoint(use=Endpoint.GLOO, address=address_of(host), port=40000, interface="eth0")
        ]
        self.frozen = set()
        self.activity = pb.Activity()
        """What every host answers to a look."""
        self.notices, self.dialled, self.asked = [], [], []
        self.formed_at = None
        self.core_seconds = 0.0
        self._ids, self._hosts = {}, {}
        self._due, self._order = [], itertools.count()

    @property
    def warnings(self):
        return [notice.warning.text for notice in self.notices if isinstance(notice, Warned)]

    @property
    def hosts(self):
        return [owner.join.machine for owner in self.job.group.seats.owners] if self.job.group else []

    def join(self, *hosts, **fields):
        for host in hosts:
            join = pb.Join(role=pb.Join.LAUNCHER, seats=1, task_id=str(host), free_port=29500)
            join.incarnation, join.previous = f"{host}-{next(self._order)}", self._ids.get(host, "")
            join.machine, join.machine_id, join.host = f"n{host}", f"id{host}", address_of(host)
            for name, value in fields.items():
                setattr(join, name, value)
            self._ids[host], self._hosts[join.incarnation] = join.incarnation, host
            self.handle(Joined(join, address_of(host)))
        return self

    def id_of(self, host):
        return self._ids[host]

    def say(self, host, **message):
        self.handle(Received(self._ids[host], pb.Up(**message)))

    def run(self, seconds=10.0):
        end = self.now + seconds
        while self.now < end:
            is_due = self._due and self._due[0][0] <= self.now + _TICK
            at, _, event = heapq.heappop(self._due) if is_due else (self.now + _TICK, 0, None)
            self.now = max(self.now, at)
            self.handle(event)
        return self

    def handle(self, event):
        began = time.process_time()
        step = self.job.handle(event, self.now)
        self.core_seconds += time.process_time() - began
        self.notices += step.notices
        if any(isinstance(notice, Formed) for notice in step.notices):
            self.formed_at = self.now
        for send in step.sends:
            member_ids, message = send.members, send.message
            for member_id in member_ids if message.HasField("look") else ():
                self._answer(member_id, pb.Up(seen=pb.Seen(request=message.look.request, seats=[self.activity])))
            for member_id in member_ids if message.HasField("check") else ():
                self.asked.append(self._hosts[member_id])
                if self._hosts[member_id] not in self.frozen:
                    self._obey(member_id, Check.FromString(message.check))

    def _answer(self, member_id, message, after=0.0):
        heapq.heappush(self._due, (self.now + _LAG + after, next(self._order), Received(member_id, message)))

    def _obey(self, member_id, check):
        host = self._hosts[member_id]
        self.dialled += [(host, int(peer.listening.secret)) for peer in check.dials.peers]
        for after, checked in answers_to(check, host, self.endpoints(host), self.facts(host), self.outcome):
            self._answer(member_id, pb.Up(checked=checked), after)
