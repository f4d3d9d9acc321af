"""Reads what a launcher has answered. Other launchers will dial its addresses, and people will read its names."""

from google.protobuf.message import DecodeError

from tracker_proto import limits
from tracker_proto.addresses import as_ip
from tracker_proto.errors import ProtocolError
from tracker_proto.v1.preflight_pb2 import Checked, Dialled, Endpoint, Fact

_OUTCOMES, _USES, _KINDS = (frozenset(enum.values()) for enum in (Dialled.Outcome, Endpoint.Use, Fact.Kind))


def read(data: bytes) -> Checked:
    """Raises ProtocolError."""
    try:
        checked = Checked.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the answer to a check is malformed: {error}") from None
    endpoints = checked.listening.endpoints
    if len(data) > limits.CHECK_BYTES or len(endpoints) > limits.CHECKED_ENDPOINTS:
        raise ProtocolError("the answer to a check is too large")
    if len(checked.listening.secret) > limits.NAME_BYTES or not all(map(_is_sound, endpoints)):
        raise ProtocolError("a launcher may listen only at an IP address and a port")
    uses, outcomes = {one.use for one in endpoints}, {miss.outcome for miss in checked.dialled.misses}
    kinds = {fact.kind for fact in (*checked.facts.facts, *checked.loaded.facts)}
    if not (uses <= _USES and outcomes <= _OUTCOMES and kinds <= _KINDS):
        raise ProtocolError("the answer to a check holds a value that the protocol does not have")
    for facts in (checked.facts.facts, checked.loaded.facts):
        for place in reversed(range(len(facts))):
            if len(facts[place].name) + len(facts[place].value) > 2 * limits.NAME_BYTES:
                del facts[place]
    return checked


def _is_sound(endpoint: Endpoint) -> bool:
    is_address = not endpoint.address or as_ip(endpoint.address) is not None
    return is_address and endpoint.port <= 65535 and len(endpoint.interface) <= limits.NAME_BYTES
