"""Most of our limits. docs/reference.md lists them with the others, and says what happens past each."""

from typing import SupportsIndex

from tracker_proto.v1 import tracker_pb2 as pb

KIB = 1024
MIB = 1024 * KIB

WORLD_SIZE = 1_000_000
LAUNCHER_SEATS = 4096
NAME_BYTES = 256
LABELS = 32
ADDRESS_FILE_BYTES = 16 * MIB
CANDIDATES = 64
HOST_LIST = 1_000_000
TOKEN_BYTES = 1024

VALUE_BYTES = 8 * MIB
GATHERED_BYTES = 16 * MIB
MESSAGE_BYTES = 24 * MIB
STORE_KEY_BYTES = 4 * KIB
STORE_KEYS = 2_000_000
STORE_BYTES = 512 * MIB
OPEN_STORE_CALLS = 4096
UNSENT_BYTES = 256 * MIB

CAUSE_CHARS = 1000
TRACEBACK_CHARS = 32 * KIB
LISTED_ABSENT = 1000
UNHEALTHY_HOSTS = 1000
LONGEST_GRACE = 600.0
PROBE_MESSAGE_BYTES = 1 * MIB
PROBED_PROCESSES = 256
SEEN_GROUPS = 64
LAST_LINES = 20
LAST_LINE_CHARS = 500
LARGEST_STEP = 10**15
PACE_PLACES = 8
PROFILE_STACKS = 100
PROFILE_SECONDS = 600.0
WARNINGS = 200
HELD_THREADS = 64
DEBUG_LINE_BYTES = 32 * KIB
DEBUG_UNREAD_BYTES = 32 * MIB

WATCHED_DISKS = 16
KNOWN_DISKS = 64
WATCHED_GPUS = 64
VITALS_BYTES = 128 * KIB
LISTED_HOSTS = 1000
DRIVER_SECONDS = 30.0

CHECK_BYTES = 2 * MIB
CHECKED_ENDPOINTS = 16
CHECK_CALLS = 64
FACTS = 2000
COMPARED_TOPICS = 20_000
COMPARED_FILE_BYTES = 1 * MIB

LOG_LINE_CHARS = 32 * MIB
LOG_PART_BYTES = 16 * MIB
LOG_BATCH_BYTES = 5 * LOG_LINE_CHARS
SAVED_LINE_BYTES = 13 * LOG_LINE_CHARS
LOG_FIELDS_CHARS = 256 * KIB
LOG_FIELD_DEPTH = 32
LOG_QUEUE_CHARS = 16 * MIB
LOG_BATCH_CHARS = 1 * MIB
LOG_BATCH_LINES = 16 * KIB
LOG_HELD_LINES = 100_000
LOG_HISTORY_CHARS = 8 * MIB
LOG_UNSHOWN_CHARS = 16 * MIB
LOG_MOST_UNSHOWN_CHARS = 512 * MIB
LOG_UNKEPT_CHARS = 64 * MIB
KEPT_LOGS_BYTES = 512 * MIB
PATTERN_SECONDS = 1.0
PATTERN_SIZE = 200_000
UNPRINTED_CHARS = 4 * MIB

RECORDS = 1000
RECORD_BYTES = 16 * MIB
RECORDED_HOSTS = 4096
RECORDED_RANK_FILES = 20_000
RECORDED_LINES = 64
RECORDED_PACKAGES = 500
LAUNCH_LINE_CHARS = 256 * KIB
GIT_SECONDS = 30.0

NOTIFIED_URLS = 16
WAITING_NOTIFICATIONS = 100
FRUITLESS_REQUEUES = 5

UNJOINED_STREAMS = 20_000
UNJOINED_SECONDS = 20.0

# The larger the job, the more rarely its members tell of their progress, so that the tracker's load has a bound.
_PACES_PER_SECOND = 1000
_STEPS_PER_SECOND = 500

_KINDS = frozenset(pb.Enter.Kind.values())
_WITH_ANY_KEYS = (pb.StoreCall.WAIT, pb.StoreCall.CHECK, pb.StoreCall.COUNT, pb.StoreCall.LIST)
_NAMES_OF_A_JOIN = [
    field.name for field in pb.Join.DESCRIPTOR.fields if isinstance(getattr(pb.Join(), field.name), str)
]


def pace_interval(window: float, world_size: int) -> float:
    return max(window, world_size / _PACES_PER_SECOND)


def steps_interval(ranks: range, world_size: int) -> float:
    """Scripts print their steps on the first rank or the last, so those members always tell at once."""
    return 0 if ranks.start == 0 or ranks.stop == world_size else world_size / _STEPS_PER_SECOND


def whole_number(what: str, value: object, least: int, most: int) -> int:
    """Returns `value` as a plain int. Raises ValueError, with both bounds, if it is not a whole number within them."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool) and least <= value.__index__() <= most:
        return value.__index__()
    shown = "one of over 30 digits" if isinstance(value, int) and abs(value) >= 10**30 else repr(value)
    raise ValueError(f"{what} must be a whole number from {least:,} to {most:,}, not {shown}")


def check_name(what: str, name: str) -> None:
    if not name.isprintable():
        raise ValueError(f"{what} {name[:40]!r} holds a control character; remove it")
    if len(name.encode()) > NAME_BYTES:
        raise ValueError(f"{what} {name[:40]!r}… is longer than {NAME_BYTES} bytes; shorten it")


def check_join(join: pb.Join) -> None:
    for what in _NAMES_OF_A_JOIN:
        check_name(what, getattr(join, what))
    if len(join.labels) > LABELS:
        raise ValueError(f"a worker may have {LABELS} labels, not {len(join.labels)}")
    for key, value in join.labels.items():
        check_name("label", key)
        check_name(f"label {key}", value)
    most = LAUNCHER_SEATS if join.role == pb.Join.LAUNCHER else 1
    if not 1 <= join.seats <= most:
        raise ValueError(f"this member may claim from 1 to {most} seats, not {join.seats}")
    if max(join.port, join.free_port, join.abort_port) > 65535:
        raise ValueError("a port must be at most 65535")
    if not join.incarnation:
        raise ValueError("a join needs an incarnation")


def check_value(size: int) -> None:
    if size > VALUE_BYTES:
        raise ValueError(
            f"a value of {size:,} bytes is over the limit of {VALUE_BYTES // MIB} MiB; "
            "send bulk data through your framework or a file"
        )


def payload_size(value: bytes) -> int:
    """Of a collective's value, whose first byte only gives its type."""
    return max(len(value) - 1, 0)


def check_enter(enter: pb.Enter) -> None:
    check_name("barrier name", enter.name)
    check_value(payload_size(enter.value))
    if enter.kind not in _KINDS:
        raise ValueError(f"unknown kind of collective: {enter.kind}")


def check_store_call(call: pb.StoreCall) -> None:
    if len(call.keys) != 1 and call.op not in _WITH_ANY_KEYS:
        raise ValueError(f"this store call takes one key, not {len(call.keys)}")
    if call.ByteSize() <= STORE_KEY_BYTES:
        return
    check_value(len(call.value))
    check_value(len(call.expected))
    sizes = [len(key.encode()) for key in call.keys]
    if max(sizes, default=0) > STORE_KEY_BYTES:
        raise ValueError(f"a store key of {max(sizes):,} bytes is over the limit of {STORE_KEY_BYTES:,}; shorten it")
    if sum(sizes) + 4 * len(sizes) > VALUE_BYTES:
        raise ValueError(f"the keys of one call are over the limit of {VALUE_BYTES // MIB} MiB; split the call")
