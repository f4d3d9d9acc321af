"""The launcher's part in the pre-flight check. It is loaded when a tracker first asks, so never on one machine."""

import asyncio
import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Callable, Mapping
from typing import Any

from tracker.agent.checks import interfaces, network, sameness
from tracker.agent.checks.interfaces import GLOO_VARIABLE, Interface, Survey
from tracker.agent.checks.network import DialListener, Outcome
from tracker.agent.checks.reads import Reads
from tracker.agent.setup.spec import WorkerSpec
from tracker.tasks import Tasks, first_of, in_thread
from tracker_proto import limits
from tracker_proto.v1.preflight_pb2 import Check, Checked, Dialled, Dials, Endpoint, Facts, Listening, Opening
from worker._client.link import Link
from worker._common import console
from worker._common.console import say
from worker._common.text import encodable, inert
from worker._watch.samples import WRONG_DATA

_LISTENING_SECONDS = 15.0  # The tracker ends a check well before, unless it has gone.
_LAST_FACTS_SECONDS = 0.5
_SURVEY_SECONDS = 1.9  # As long as the tracker holds a group back for `warn`.


class LocalPreflight:
    def __init__(self, tasks: Tasks, spec: WorkerSpec) -> None:
        self._tasks = tasks
        self._running_on: Link | None = None  # That of the latest generation whose ranks have started.
        self._spec = spec
        self._stranded: Survey | None = None  # It has shown that gloo needs to be given an interface.
        self._has_warned_of_jax = False
        self._variables: dict[str, str] = {}
        self._part: _NetworkCheck | None = None
        self._reading: set[asyncio.Task[object]] = set()
        self._stated: set[tuple[int, str]] = set()  # A wrapper and its script may load the same package.
        self._unread: tuple[Reads, dict[str, Facts]] | None = None  # The files that count only once they are read.

    def hear(self, link: Link, data: bytes, free_master_port: Callable[[], None]) -> None:
        """`free_master_port` lets go of the port that the launcher holds for rank 0."""
        check, part = Check.FromString(data), self._part
        if check.HasField("opening"):
            self._stop_listening()
            self._part = _NetworkCheck(link, check.request)
            self._tasks.spawn(self._take_part(self._part, check.opening, free_master_port))
            if check.opening.is_before_start:
                self._tasks.spawn(self._describe(self._part))
        elif part and part.link is link and part.request == check.request:
            part.orders.put_nowait(check.dials if check.HasField("dials") else None)

    async def await_survey(self) -> None:
        """A slow or suspended launcher gets its seat with the tracker's question, and gloo needs the answer."""
        if (part := self._part) and not part.is_surveyed.is_set():
            await first_of(part.is_surveyed.wait(), asyncio.sleep(part.asked_at + _SURVEY_SECONDS - time.monotonic()))

    def prepare_start(self, link: Link) -> Mapping[str, str]:
        """Makes way for the ranks, and returns the variables that they need."""
        if self._part:
            self._part.have_ranks_started = True
            self._part.leave_master_port()
            self._listen_for_reads(self._part)
        self._running_on = link
        if (survey := self._stranded) and survey.route and not self._variables:
            self._variables = {GLOO_VARIABLE: survey.route.name}
            say(
                f"setting {GLOO_VARIABLE}={inert(survey.route.name)}, because gloo would listen on "
                f"{survey.gloo[0].address}, which no other host can reach"
            )
        return self._variables

    async def finish_generation(self) -> None:
        """A short script's modules are known only as it ends."""
        self._stop_listening()
        if self._part:
            self._tell_reads(self._part.link)
        self._forget_unread()
        if self._reading:
            await asyncio.wait(self._reading, timeout=_LAST_FACTS_SECONDS)
        self._stated.clear()

    def hear_loaded(self, loaded: Any) -> None:
        """Takes what a probe has sent. It comes from the user's process, and may be wrong."""
        if not (link := self._running_on):
            return
        with contextlib.suppress(*WRONG_DATA):
            modules = [
                (str(name), str(path), str(version)) for name, path, version in loaded["modules"][: limits.FACTS]
            ]
            if any(name == "jaxlib" for name, _, _ in modules):
                self._warn_of_jax()
            self._reading.add(task := self._tasks.spawn(self._describe_loaded(link, str(loaded["python"]), modules)))
            task.add_done_callback(self._reading.discard)

    def _warn_of_jax(self) -> None:
        """It has a gloo of its own, which goes only by the host's name."""
        if (survey := self._stranded) and survey.route and not self._has_warned_of_jax and not interfaces.has_gpus():
            self._has_warned_of_jax = True
            say(
                f"warning: JAX ignores {GLOO_VARIABLE}, so its collectives on CPUs listen on "
                f"{survey.gloo[0].address}, which no other host can reach; in /etc/hosts, give this host's "
                f"name the address {survey.route.address}"
            )

    def _stop_listening(self) -> None:
        if self._part:
            self._part.leave_master_port()
            self._part.orders.put_nowait(None)

    async def _take_part(self, part: "_NetworkCheck", opening: Opening, free_master_port: Callable[[], None]) -> None:
        environment, join = {**os.environ, **self._variables}, part.link.session.join
        survey = await in_thread(interfaces.survey, environment, join.host, opening.landmarks)
        part.is_surveyed.set()
        if opening.is_before_start and survey.is_gloo_stranded and survey.route:
            self._stranded = survey
            if part.have_ranks_started and not self._variables:
                say(
                    f"warning: looking up this host's name took {time.monotonic() - part.asked_at:.0f} s, so the ranks "
                    f"have started without {GLOO_VARIABLE}. gloo would listen on {survey.gloo[0].address}, which no "
                    f"other host can reach; export {GLOO_VARIABLE}={inert(shlex.quote(survey.route.name))}"
                )
            else:
                steered = interfaces.choose_as_gloo(survey.own, {GLOO_VARIABLE: survey.route.name}, ())
                survey = dataclasses.replace(survey, gloo=steered)
        if not opening.listens:
            part.answer(Checked(listening=Listening()))
            return
        with contextlib.closing(part):
            endpoints = await part.listen(_endpoints(survey, is_gloo_ours=bool(self._variables)))
            if opening.leads:
                free_master_port()
                endpoints += await part.listen_on_master_port(join.free_port)
            part.answer(Checked(listening=Listening(secret=part.secret, endpoints=endpoints)))
            await first_of(part.obey({one.address for one in survey.own}), asyncio.sleep(_LISTENING_SECONDS))

    async def _describe(self, part: "_NetworkCheck") -> None:
        facts = await in_thread(sameness.before_start, self._spec.command, self._spec.role, dict(os.environ))
        unread = await in_thread(self._watch_files)  # Before the answer, which lets the ranks start.
        self._forget_unread()
        self._unread = unread
        self._listen_for_reads(part)
        part.answer(Checked(facts=facts))

    def _watch_files(self) -> tuple[Reads, dict[str, Facts]] | None:
        """Where that cannot be done, they are not compared."""
        with contextlib.suppress(OSError):
            if facts := sameness.if_read(self._spec.command, self._spec.role):
                return Reads(facts), facts
        return None

    def _listen_for_reads(self, part: "_NetworkCheck") -> None:
        if self._unread and part.have_ranks_started:
            asyncio.get_running_loop().add_reader(self._unread[0].descriptor, self._tell_reads, part.link)

    def _tell_reads(self, link: Link) -> None:
        if self._unread:
            reads, facts = self._unread
            for path in reads.take():
                link.tell_checked(Checked(loaded=facts[path]).SerializeToString())

    def _forget_unread(self) -> None:
        if self._unread:
            asyncio.get_running_loop().remove_reader(self._unread[0].descriptor)
            self._unread[0].close()
            self._unread = None

    async def _describe_loaded(self, link: Link, python: str, modules: list[sameness.Module]) -> None:
        facts = await in_thread(sameness.once_loaded, self._spec.command, self._spec.role, python, modules)
        new = [fact for fact in facts.facts if (fact.kind, fact.name) not in self._stated]
        if new := new[: max(limits.FACTS - len(self._stated), 0)]:
            self._stated.update((fact.kind, fact.name) for fact in new)
            loaded = Facts(role=facts.role, program=facts.program, facts=new)
            link.tell_checked(Checked(loaded=loaded).SerializeToString())


class _NetworkCheck:
    """This launcher's listeners and dials in one check."""

    def __init__(self, link: Link, request: int) -> None:
        self.link = link
        self.request = request
        self.secret = network.make_secret()
        self.asked_at = time.monotonic()
        self.is_surveyed = asyncio.Event()
        self.have_ranks_started = False
        self.orders: asyncio.Queue[Dials | None] = asyncio.Queue()
        """None ends the check."""
        self._listeners: list[DialListener] = []
        self._master = DialListener(self.secret)
        self._master_dials: list[asyncio.Future[Outcome]] = []

    def answer(self, checked: Checked) -> None:
        checked.request = self.request
        self.link.tell_checked(checked.SerializeToString())

    async def listen(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        """Returns them with their ports, and without those at which it cannot listen."""
        ports = {"": 0}
        for address in {endpoint.address for endpoint in endpoints} - {""}:
            self._listeners.append(listener := DialListener(self.secret))
            with contextlib.suppress(OSError):
                ports[address] = await listener.open(address)
        for endpoint in endpoints:
            endpoint.port = ports.get(endpoint.address, 0)
        return [endpoint for endpoint in endpoints if endpoint.address in ports]

    async def listen_on_master_port(self, port: int) -> list[Endpoint]:
        with contextlib.suppress(OSError):
            if self._may_use_master_port:
                return [Endpoint(use=Endpoint.MASTER, port=await self._master.open("", port))]
        return []

    def leave_master_port(self) -> None:
        """From now on it is rank 0's. Nothing of ours may hold it, or call it."""
        self._master.close()
        for dial in self._master_dials:
            dial.cancel()

    async def obey(self, own: set[str]) -> None:
        async with Tasks(console.report_crash) as rounds:
            while dials := await self.orders.get():
                rounds.spawn(self._dial(dials, own))

    def close(self) -> None:
        self.leave_master_port()
        for listener in self._listeners:
            listener.close()

    @property
    def _may_use_master_port(self) -> bool:
        return not (self._master.is_closed or self.link.settled.is_set)

    async def _dial(self, dials: Dials, own: set[str]) -> None:
        calls: dict[tuple[int, str, int], asyncio.Future[Outcome]] = {}  # gloo and NCCL mostly share a listener.
        wanted = []
        for peer in dials.peers:
            for place, endpoint in enumerate(peer.listening.endpoints):
                if (key := (peer.number, endpoint.address, endpoint.port)) not in calls:
                    calls[key] = self._call(endpoint, peer.listening.secret, own, dials.seconds)
                wanted.append((peer.number, place, calls[key]))
        await asyncio.gather(*calls.values(), return_exceptions=True)
        outcomes = (
            (peer, place, Dialled.UNKNOWN if call.cancelled() else call.result()) for peer, place, call in wanted
        )
        misses = [Dialled.Miss(peer=peer, endpoint=place, outcome=outcome) for peer, place, outcome in outcomes]
        misses = [miss for miss in misses if miss.outcome != Dialled.REACHED]
        self.answer(Checked(dialled=Dialled(round=dials.round, misses=misses)))

    def _call(self, endpoint: Endpoint, secret: bytes, own: set[str], seconds: float) -> "asyncio.Future[Outcome]":
        is_master = endpoint.use == Endpoint.MASTER
        host = self.link.master_address(endpoint.address) if is_master else endpoint.address
        call = asyncio.ensure_future(network.dial(host, endpoint.port, secret, own, seconds))
        if is_master:
            self._master_dials.append(call)
            if not self._may_use_master_port:
                call.cancel()
        return call


def _endpoints(survey: Survey, is_gloo_ours: bool) -> list[Endpoint]:
    """NCCL's choice matters only where it may run. One that cannot be dialled is not known to be good or bad."""

    def endpoint(use: "Endpoint.Use.ValueType", interface: Interface, is_named: bool = False) -> Endpoint:
        name = encodable(interface.name)[: limits.NAME_BYTES]
        return Endpoint(use=use, address=interface.address, interface=name, is_named=is_named)

    endpoints = [endpoint(Endpoint.GLOO, one, survey.is_gloo_named and not is_gloo_ours) for one in survey.gloo]
    if survey.nccl and not survey.nccl.is_link_local and (survey.is_nccl_named or interfaces.has_gpus()):
        endpoints.append(endpoint(Endpoint.NCCL, survey.nccl, survey.is_nccl_named))
    return endpoints + ([endpoint(Endpoint.ROUTE, survey.route)] if survey.route else [])
