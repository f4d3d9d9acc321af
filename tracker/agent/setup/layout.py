"""Who hosts the tracker, how many launchers make the world, and which of them this is.

`decide` is pure. Every launcher of a job runs it alone, on what it was told and what it sees, and all must come to the
same layout. Where one cannot be sure of that, it raises ValueError with the remedy.
"""

import enum
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.host_match import Machine, Match
from tracker_proto import limits
from tracker_proto.addresses import DEFAULT_PORT, Address, is_loopback, short_name
from worker._common.schedulers.found import Allocation, TaskIdentity
from worker._common.text import count

_TORCHS_MASTER_PORT = 29500
_JOBS_PORTS = range(20_000, 29_000)  # Below torch's, and those that the system gives out.
_POD = re.compile(r".+-[0-9]+-[0-9]+")


class Role(enum.Enum):
    ALONE = "hosts a tracker for its own children"
    SERVES = "hosts one, because it was told to"
    FOLLOWS = "joins the address that it was given"
    HOSTS = "hosts one for all"
    HOSTS_IF_FIRST = "hosts one for all, unless another launcher on this machine already does"
    JOINS = "joins the launcher that hosts"


@dataclass(frozen=True)
class Surroundings:
    machine: Machine
    task: TaskIdentity | None = None
    allocation: Allocation | None = None
    source: str = ""
    """Of the allocation."""
    unlisted_peers: str = ""
    """Why this machine seems to be one of several, although nothing lists them."""
    has_address: bool = False
    """A flag or a variable says where the tracker is."""

    @property
    def machines(self) -> int:
        """How many the allocation lists."""
        return len(set(self.allocation.hosts)) if self.allocation else 0

    @property
    def is_batch_shell(self) -> bool:
        """Of a job on several nodes. A task of srun's has its step's list of nodes, and a number."""
        return self.source == "SLURM_JOB_NODELIST" and self.machines > 1 and not self.task


@dataclass(frozen=True)
class Layout:
    role: Role
    launchers: int = 1
    least: int | None = None
    """If fewer launchers will do."""
    source: str = ""
    """Of that number."""
    tracker: Address | None = None
    why_there: str = ""
    """What the user cannot know about that address, for when nothing answers at it."""
    guesses: Sequence[Address] = ()
    known_as: str | None = None
    """The name by which the others find this machine."""
    hosts: Sequence[str] = ()
    place: int | None = None
    """This machine's, among those."""
    task_id: str = ""
    is_torchruns: bool = False
    """Each launcher is a node of its own, and shares nothing with the others but its command line."""
    warning: str = ""


def decide(flags: LaunchFlags, seats: int, around: Surroundings) -> Layout:
    expects_others = flags.tracker.world_size > seats
    layout = _decide(flags, around, expects_others)
    is_first = layout.role in (Role.HOSTS, Role.HOSTS_IF_FIRST)
    if is_first and around.is_batch_shell and (layout.launchers > 1 or expects_others):
        # It is not refused, since the script may start the other launchers in a way of its own.
        warning = (
            "this is Slurm's batch shell, which runs on the first node alone, so srun is probably missing: "
            "no other launcher will join unless you put srun before the command"
        )
        return replace(layout, warning=warning)
    return layout


def _decide(flags: LaunchFlags, around: Surroundings, expects_others: bool) -> Layout:
    task, nodes = around.task, flags.nodes
    task_id = str(flags.node_rank) if flags.node_rank is not None else task.task_id if task else ""
    if flags.node_rank is not None and nodes and flags.node_rank >= nodes[1]:
        raise ValueError(f"--node-rank {flags.node_rank} does not fit --nnodes {nodes[1]}; they count from 0")
    if flags.standalone and nodes and nodes[0] > 1:
        raise ValueError(f"--standalone is for one machine, and --nnodes asks for {nodes[0]}; leave one of them out")
    if flags.standalone:
        return _alone(around, "--standalone")
    if flags.serve or around.has_address:
        least, most = nodes or (None, (task and task.size) or 1)
        source = "--nnodes" if nodes else task.source if task else ""
        return Layout(Role.SERVES if flags.serve else Role.FOLLOWS, most, least, source, task_id=task_id)
    if nodes and nodes[1] == 1:
        return _alone(around, "--nnodes 1")
    if nodes and (flags.endpoint or flags.master_addr or (flags.node_rank is not None and not around.allocation)):
        return _as_torchrun(flags, around, *nodes, task_id)
    if around.allocation:
        return _in_allocation(flags, around, task_id, expects_others)
    if nodes:
        raise ValueError(f"--nnodes {nodes[1]} needs a place to meet; add --rdzv-endpoint HOST:PORT, or --hosts A,B")
    if task and (task.size or 1) > 1 and not expects_others:
        raise ValueError(
            f"{task.source} says {task.size} launchers, but nothing tells them where to meet, so each would train "
            "alone. List their hosts in --hosts or TRACKER_HOSTS, or give --standalone for separate jobs"
        )
    if around.unlisted_peers and not expects_others:
        raise ValueError(f"{around.unlisted_peers}. If it is to train alone, give --standalone")
    return Layout(Role.ALONE, task_id=task_id)


def _alone(around: Surroundings, because: str) -> Layout:
    warning = ""
    if (task := around.task) and (task.size or 1) > 1:
        warning = f"{task.source} says {task.size} launchers, but with {because} each trains alone"
    elif around.machines > 1:
        warning = f"{around.source} lists {around.machines} hosts, but with {because} this one trains alone"
    return Layout(Role.ALONE, warning=warning)


def _as_torchrun(flags: LaunchFlags, around: Surroundings, least: int, launchers: int, task_id: str) -> Layout:
    """In the static form, MASTER_PORT is rank 0's, so the tracker takes the port a hundred above: 29600 by default."""
    master_port = flags.master_port or _TORCHS_MASTER_PORT
    beside = Address(flags.master_addr or "127.0.0.1", master_port + (100 if master_port < 65436 else -100))
    meeting = flags.endpoint or beside
    meeting = meeting._replace(port=_given_port(flags) or meeting.port)
    machine, task, allocation = around.machine, around.task, around.allocation
    is_nowhere = meeting.host in ("0.0.0.0", "::")
    is_spread = task and task.size == launchers and around.machines > 1
    if is_spread and is_loopback(meeting.host) and allocation and not all(map(is_loopback, allocation.hosts)):
        raise ValueError(
            f"{meeting.host} is a loopback address, so each of the hosts in {around.source} would dial itself; "
            "give the first one's name, or leave out --rdzv-endpoint and --master-addr"
        )
    node_rank, warning = flags.node_rank, ""
    if node_rank == 0 and launchers > 1 and machine.leads_elsewhere(meeting.host) and not is_nowhere:
        if task and task.size == launchers and not task.is_first:  # $SLURM_PROCID was expanded by the batch script.
            node_rank, task_id = None, task.task_id
            warning = f"--node-rank is 0 on a machine that is not {meeting.host}, so the task's own number is used"
        else:
            warning = f"--node-rank 0 hosts the job, but {meeting.host} is not an address of this machine"
    if node_rank is not None:
        role = Role.HOSTS if node_rank == 0 else Role.JOINS
    elif flags.is_host is not None:
        role = Role.HOSTS if flags.is_host else Role.JOINS
    else:
        role = Role.HOSTS_IF_FIRST if is_nowhere or machine.match(meeting.host) else Role.JOINS
    return Layout(
        role,
        launchers,
        least,
        source="--nnodes",
        tracker=meeting,
        why_there=_why_at(meeting, flags, machine),
        known_as=None if is_nowhere else meeting.host,
        place=None if role is Role.JOINS else 0,
        task_id=task_id,
        is_torchruns=True,
        warning=warning,
    )


def _why_at(meeting: Address, flags: LaunchFlags, machine: Machine) -> str:
    if is_loopback(meeting.host) or (flags.node_rank and machine.match(meeting.host) is Match.LOCALLY):
        return (
            f"{meeting.host} is loopback here, and leads to no other machine; "
            "if node 0 is elsewhere, give its real address"
        )
    if flags.endpoint or _given_port(flags):
        return ""
    master_port = flags.master_port or _TORCHS_MASTER_PORT
    return f"Rank 0 needs --master-port {master_port} for itself, so {_other_port(meeting.port)}"


def _other_port(port: int) -> str:
    return f"the tracker takes {port}; if a firewall closes that, open it, or give every launcher another with --port"


def _in_allocation(flags: LaunchFlags, around: Surroundings, task_id: str, expects_others: bool) -> Layout:
    machine, task, allocation, source = around.machine, around.task, around.allocation, around.source
    assert allocation is not None
    is_numbered = bool(task and task.size) or (task_id.isdecimal() and not (task and task.scope))
    # Where launchers are numbered, a host may be listed once for each that it runs.
    hosts = list(allocation.hosts) if is_numbered else machine.distinct(allocation.hosts)
    listed = len(hosts) if allocation.is_one_each else 1
    launchers, counted_by = (task.size, task.source) if task and task.size else (listed, source)
    least = None
    if flags.nodes:
        if launchers > 1 and not flags.nodes[0] <= launchers <= flags.nodes[1]:
            raise ValueError(
                f"--nnodes asks for {flags.nodes[1]} launchers, but {counted_by} says {launchers}; leave it out"
            )
        if launchers == 1 and not allocation.is_one_each and not task and len(hosts) > 1:
            raise ValueError(
                f"--nnodes asks for {flags.nodes[1]} launchers, and this is the only one; put srun before it"
            )
        (least, launchers), counted_by = flags.nodes, "--nnodes"
    if launchers == 1 and not expects_others:
        if len(set(hosts)) == 1 or (task and task.size):
            return Layout(Role.ALONE, task_id=task_id)
        warning = f"{source} lists {count(len(hosts), 'host')}, but only this one trains; put srun before the command"
        return Layout(Role.ALONE, task_id=task_id, warning=warning)

    port = _given_port(flags) or _port_of(allocation.job)
    layout = Layout(Role.JOINS, launchers, least, counted_by, Address(hosts[0], port), task_id=task_id)
    layout = replace(layout, hosts=hosts if allocation.is_one_each else ())
    if allocation.job and not _given_port(flags):
        layout = replace(layout, why_there=f"Each job has a port of its own, so {_other_port(port)}")
    if task and task.node and task.node[0] in hosts:
        return _hosting(layout, hosts[0]) if task.node == (hosts[0], 0) else layout
    if is_numbered:
        return _by_number(layout, machine, hosts, allocation, TaskIdentity(task_id, None).is_first)
    layout = _by_place(layout, around, hosts)
    if allocation.may_be_batch_script and not flags.nodes and not expects_others:
        return replace(layout, least=1)
    return layout


def _by_number(layout: Layout, machine: Machine, hosts: list[str], allocation: Allocation, is_first: bool) -> Layout:
    """Task 0 hosts, wherever it is. So the others may have to look for it."""
    assert layout.tracker is not None
    distinct = list(dict.fromkeys(hosts))
    if allocation.task_0_is_first or len(distinct) == 1:
        return _hosting(layout, hosts[0]) if is_first else layout
    if not is_first:
        others = [Address(host, layout.tracker.port) for host in distinct[1 : limits.CANDIDATES]]
        return replace(layout, guesses=others)
    places = machine.places(distinct)
    if places and places[0] >= limits.CANDIDATES:
        raise ValueError(f"Task 0 is on {distinct[places[0]]}, where the others will not look; list that host first")
    if places or not machine.leads_elsewhere(hosts[0]):
        return _hosting(layout, distinct[places[0] if places else 0])
    return _hosting(layout, None)


def _by_place(layout: Layout, around: Surroundings, hosts: list[str]) -> Layout:
    machine, task = around.machine, around.task
    places = machine.places(hosts)
    if len(places) > 1 and not all(map(is_loopback, hosts)):
        local = min((hosts[place] for place in places), key=lambda host: not is_loopback(host))
        other = next(hosts[place] for place in places if hosts[place] != local)
        raise ValueError(
            f"{around.source} lists both {local} and {other}, and here both mean this machine; "
            f"replace {local} by a name or an address that means the same everywhere"
        )
    if len(places) > 1:
        return replace(_hosting(layout, hosts[0]), role=Role.HOSTS_IF_FIRST)
    if not places and task and task.is_first:  # A pod that the list knows by a service's name.
        is_another_pod = _POD.fullmatch(short_name(hosts[0])) and (
            _POD.fullmatch(short_name(task.scope)) or machine.leads_elsewhere(hosts[0])
        )
        places = [] if is_another_pod else [0]
    layout = replace(layout, place=places[0] if places else None)
    if places != [0]:
        return layout
    if is_loopback(hosts[0]) and machine.match(hosts[-1]) is Match.NONE:
        warning = f"{around.source} starts with {hosts[0]}, by which no other host can find this one; give its name"
        return replace(_hosting(layout, None), warning=warning)
    return _hosting(layout, hosts[0])


def _hosting(layout: Layout, known_as: str | None) -> Layout:
    return replace(layout, role=Role.HOSTS, known_as=known_as)


def _given_port(flags: LaunchFlags) -> int | None:
    """For launchers that meet at it. Any other may be given 0 or a range."""
    if flags.tracker.port is None:
        return None
    if not ((port := str(flags.tracker.port).strip()).isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"The other launchers cannot guess --port {port}; give one number from 1 to 65535")
    return int(port)


def _port_of(job: str) -> int:
    """Jobs that share a machine must not share a port."""
    return _JOBS_PORTS[zlib.crc32(job.encode()) % len(_JOBS_PORTS)] if job else DEFAULT_PORT
