"""Reads what a launcher has answered. Other launchers will dial its addresses, and people will read its names."""

from google.protobuf.message import DecodeError

from tracker_proto import limits
from tracker_proto.addresses import as_ip
from tracker_proto.errors import ProtocolError
from tracker_proto.v1.preflight_pb2 import Checked, Dialled, Endpoint, Fact

_OUTCOMES, _USES, _KINDS = (frozenset(enum.values()) for enum in (Dialled.Outcome, Endpoint.Use, Fact.Kind))


def read(data: bytes) -> Checked:
    """Raises ProtocolError. What only a later release knows is left out, or counts as not known."""
    try:
        checked = Checked.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the answer to a check is malformed: {error}") from None
    endpoints = checked.listening.endpoints
    if len(data) > limits.CHECK_BYTES or len(endpoints) > limits.CHECKED_ENDPOINTS:
        raise ProtocolError("the answer to a check is too large")
    if len(checked.listening.secret) > limits.NAME_BYTES or not all(map(_is_sound, endpoints)):
        raise ProtocolError("a launcher may listen only at an IP address and a port")
    for place in reversed(range(len(endpoints))):
        if endpoints[place].use not in _USES:
            del endpoints[place]
    for miss in checked.dialled.misses:
        miss.outcome = miss.outcome if miss.outcome in _OUTCOMES else Dialled.UNKNOWN
    for facts in (checked.facts.facts, checked.loaded.facts):
        for place in reversed(range(len(facts))):
            if (fact := facts[place]).kind not in _KINDS or len(fact.name) + len(fact.value) > 2 * limits.NAME_BYTES:
                del facts[place]
    return checked


def _is_sound(endpoint: Endpoint) -> bool:
    is_address = not endpoint.address or as_ip(endpoint.address) is not None
    return is_address and endpoint.port <= 65535 and len(endpoint.interface) <= limits.NAME_BYTES
