"""How a seat ended, as the tracker is told."""

import traceback

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.fields import as_text
from worker._common.reports import describe_status
from worker._common.text import cut, cut_middle, encodable


def failure(
    cause: str, trace: str = "", status: int = 0, kind: "pb.FailureKind.ValueType" = pb.KIND_UNKNOWN
) -> pb.Exit:
    return pb.Exit(
        cause=encodable(cut(cause, limits.CAUSE_CHARS)),
        traceback=encodable(cut_middle(trace, limits.TRACEBACK_CHARS)),
        status=status,
        kind=kind,
    )


def failure_of(error: BaseException | None) -> pb.Exit | None:
    """None for a clean end."""
    if isinstance(error, SystemExit):
        if not error.code:
            return None
        status = error.code & 0xFF if isinstance(error.code, int) else 1
        said = "" if isinstance(error.code, int) else f": {as_text(error.code)}"
        return failure(describe_status(status) + said, status=status, kind=pb.KIND_EXIT)
    if error is None or isinstance(error, GeneratorExit):
        return None
    first_line = as_text(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line}".removesuffix(": ")
    return failure(cause, "".join(traceback.format_exception(error)), kind=pb.KIND_EXCEPTION)
