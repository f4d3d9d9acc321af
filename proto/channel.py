"""gRPC names and options that both ends share. Most of gRPC's defaults are wrong for this job."""

import math

from tracker_proto import limits

SERVICE = "cluster_tracker.v1.Tracker"
PROTOCOL = "2"

INSTANCE_KEY = "tracker-instance"
TOKEN_KEY = "authorization"
JOB_KEY = "tracker-job-bin"
PROTOCOL_KEY = "tracker-protocol"
INSTALL_KEY = "tracker-install-bin"
TOKEN_NAME_KEY = "tracker-token-name"
REFUSAL_KEY = "tracker-refusal"

Options = list[tuple[str, int | str]]

_NEVER_MS = 2**31 - 1
# The share of the heartbeat timeout that passes before a ping. Any traffic puts a ping off, so with the shorter pause
# on the caller's side, only callers ping.
_CALLERS_PAUSE, _TRACKERS_PAUSE = 0.3, 0.4


def same_job(trackers: str, callers: str) -> bool:
    """No name matches any, and a Slurm job's name matches each of its steps."""
    return not trackers or not callers or trackers == callers or trackers.startswith(f"{callers}-step")


def _milliseconds(seconds: float) -> int:
    return _NEVER_MS if math.isinf(seconds) else max(10, min(_NEVER_MS, round(seconds * 1000)))


def _shared_options(heartbeat_timeout: float, share: float) -> Options:
    # The pause before a ping and the wait for its answer add up to the heartbeat timeout.
    pause = _milliseconds(heartbeat_timeout * share)
    wait = _milliseconds(heartbeat_timeout * (1 - share))
    return [
        ("grpc.keepalive_time_ms", pause),
        ("grpc.keepalive_timeout_ms", wait),
        ("grpc.http2.ping_timeout_ms", wait),  # Otherwise a minute, whatever the line above says.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.enable_channelz", 0),
        ("grpc.http2.bdp_probe", 0),  # Its pings slow small messages, and its large windows would buffer unread logs.
    ]


def client_options(heartbeat_timeout: float) -> Options:
    return [
        *_shared_options(heartbeat_timeout, _CALLERS_PAUSE),
        ("grpc.max_receive_message_length", limits.SAVED_LINE_BYTES),
        ("grpc.enable_http_proxy", 0),  # Otherwise http_proxy diverts even loopback.
        ("grpc.use_local_subchannel_pool", 1),  # Each worker gets its own connection, and no inherited backoff.
        ("grpc.enable_retries", 0),
        ("grpc.min_reconnect_backoff_ms", 5000),  # In truth, the time allowed for a handshake.
    ]


def server_options(heartbeat_timeout: float) -> Options:
    return [
        *_shared_options(heartbeat_timeout, _TRACKERS_PAUSE),
        ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
        ("grpc.so_reuseport", 0),  # Otherwise two trackers share a port in silence.
        ("grpc.http2.min_ping_interval_without_data_ms", 1),
        ("grpc.http2.max_ping_strikes", 0),
        # A whole cluster may call in the same instant.
        ("grpc.server.max_pending_requests", 2 * limits.WORLD_SIZE),
        ("grpc.server.max_pending_requests_hard_limit", 2 * limits.WORLD_SIZE),
        ("grpc.server_max_unrequested_time_in_server", 3600),
        ("grpc.server_handshake_timeout_ms", _milliseconds(limits.UNJOINED_SECONDS)),
        ("grpc.max_connection_idle_ms", _milliseconds(limits.UNJOINED_SECONDS)),
    ]
