"""Healing schedules in which launchers take part in the pre-flight check, and one host may be firewalled or odd.

Kills, cut links, suspensions and crashes of the tracker fall into the checks. None of them may pass for a finding.
"""

import dataclasses

from support.checked_job import address_of, answers_to, facts
from support.simulated_healing import Agent, HealingWorld
from support.simulated_world import FAULTS_END, START
from tracker.core.model import notices
from tracker_proto.v1.preflight_pb2 import Check, Dialled, Endpoint
from worker._client import actions

_FAULTS_IN_A_CHECK = ("kill", "suspend", "partition", "reset", "depart", "crash", "pause")


class CheckingAgent(Agent):
    def __init__(self, world, task_id, seats, **fields):
        super().__init__(world, task_id, seats, machine_id=task_id, **fields)

    def apply(self, step, *arguments):
        def noting_checks(*arguments):
            for action in (taken := step(*arguments)):
                if isinstance(action, actions.Check):
                    self._obey(Check.FromString(action.data))
            return taken

        super().apply(noting_checks, *arguments)

    def _obey(self, check):
        world = self.world
        hosts = list(world.seats)
        if check.HasField("opening"):
            world.listeners[self.machine] = self
        elif check.HasField("dials") and check.dials.round == 1:
            world.aim_fault_at(self)

        def outcome(source, target, endpoint):
            """Nothing answers for a launcher that has gone, or whose whole machine stands still."""
            listener = world.listeners[hosts[target]]
            is_up = listener.alive and listener.frozen_until <= world.now
            return Dialled.REACHED if is_up and hosts[target] != world.firewalled_host else Dialled.NO_ANSWER

        number = hosts.index(self.machine)
        endpoint = Endpoint(use=Endpoint.GLOO, address=address_of(number), port=40000, interface="eth0")
        own = facts(train=str(self.machine == world.odd_host))

        def answer():
            for after, checked in answers_to(check, number, [endpoint], own, outcome):
                world.after(after + world.random.uniform(0, 0.1), self.apply, self.session.tell_checked, checked)

        world.after(world.random.uniform(0, 0.1), answer)


class CheckingWorld(HealingWorld):
    def make_rules(self):
        rng, rules = self.random, super().make_rules()
        mode = rng.choice(["warn", "strict"])
        self.listeners = {}
        # With `strict`, these could rightly end the job, and a healing schedule must finish.
        self.firewalled_host, self.odd_host = (
            rng.choice([None, *self.seats]) if mode == "warn" else None for _ in range(2)
        )
        return dataclasses.replace(rules, preflight=mode)

    def make_member(self, host, **fields):
        if self.seats[host]:
            return CheckingAgent(self, host, self.seats[host], **fields)
        return super().make_member(host, **fields)

    def aim_fault_at(self, launcher):
        """A check is so short that the schedule's own faults would seldom fall into one."""
        if not self.is_gentle and self.now < START + FAULTS_END and self.random.random() < 0.1:
            self.after(0, self._strike, self.random.choice(_FAULTS_IN_A_CHECK), launcher)

    def _strike(self, fault, launcher):
        if launcher.alive:
            self.note("FAULT", fault, launcher.id)
            self.troubled = True
            self.apply_fault(fault, launcher)

    def noticed(self, notice):
        if isinstance(notice, notices.Warned):
            warning = notice.warning
            at_fault = {"network": self.firewalled_host, "mismatch": self.odd_host}[warning.kind]
            assert at_fault and at_fault in warning.text, f"a false alarm: {warning.text}"
            assert warning.host in ("", at_fault), f"a good host was singled out: {warning.text}"
            self.seen.add(warning.kind)
        super().noticed(notice)

    def check_blame(self, failure):
        if failure.symptom == "network":
            assert self.firewalled_host, f"a sound network was blamed for: {failure.cause}"
        else:
            super().check_blame(failure)
