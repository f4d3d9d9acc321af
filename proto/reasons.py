"""Why a caller is turned away. These are plain strings, because users compare them with `Rejected.reason`."""

FULL = "full"
FINISHED = "finished"
DUPLICATE = "duplicate"
BAD_RANK = "bad_rank"
SIZE_MISMATCH = "size_mismatch"
WRONG_JOB = "wrong_job"
UNAUTHENTICATED = "unauthenticated"
VERSION = "version"
EXCLUDED = "excluded"
UNHEALTHY = "unhealthy"
REJECTIONS = (
    FULL,
    FINISHED,
    DUPLICATE,
    BAD_RANK,
    SIZE_MISMATCH,
    WRONG_JOB,
    UNAUTHENTICATED,
    VERSION,
    EXCLUDED,
    UNHEALTHY,
)

# These two only say that the right tracker is elsewhere.
STANDBY = "standby"
STALE = "stale"
