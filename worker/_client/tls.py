"""A caller's side of TLS. gRPC reports every mismatch as a closed socket, so we look for the reason ourselves."""

import os
import socket

from tracker_proto import channel as wire
from tracker_proto.addresses import Address
from worker._common.files import read_pem
from worker._common.rpc import grpc
from worker._common.settings import settings

_HANDSHAKE_SECONDS = 1.0
_SETTINGS = b"\x04"  # The type of the frame with which each side opens HTTP/2. It is a frame's fourth byte.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0" + _SETTINGS + b"\0\0\0\0\0"

Security = tuple[grpc.ChannelCredentials, wire.Options]


def has_own_files() -> bool:
    return bool(settings.tls_ca or settings.tls_cert or settings.tls_key)


def by_own_files(address: Address) -> Security:
    paths = {
        "TRACKER_TLS_CA": settings.tls_ca,
        "TRACKER_TLS_KEY": settings.tls_key,
        "TRACKER_TLS_CERT": settings.tls_cert,
    }
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise ValueError("TRACKER_TLS_CERT and TRACKER_TLS_KEY go together; set both")
    pems = [read_pem(path, name) if path else None for name, path in paths.items()]
    return grpc.ssl_channel_credentials(*pems), [("grpc.default_authority", str(address))]


def by_token(token: str) -> Security:
    from worker._common import certificates

    trusted = grpc.ssl_channel_credentials(certificates.authority_of(token))
    return trusted, [("grpc.ssl_target_name_override", certificates.name_of(token))]


def name_of(token: str) -> str:
    from worker._common import certificates

    return certificates.name_of(token)


def answers_in_clear(connected: socket.socket) -> bool:
    """A server that expects TLS hangs up instead. Raises TimeoutError."""
    try:
        connected.sendall(_PREFACE)
        return connected.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS
    except ConnectionError:
        return False


def mismatch(endpoint: Address, name: str) -> str | None:
    """What the user's own certificates, on either side, keep from working. None if the server does not speak TLS."""
    import ssl  # Slow to load, and needed only after a failure.

    ca, cert, key = settings.tls_ca, settings.tls_cert, settings.tls_key
    wanted = bool(ca or cert)
    try:
        context = ssl.create_default_context(cadata=read_pem(ca, "TRACKER_TLS_CA").decode() if ca else None)
        if cert and key:
            context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), password="")
    except ssl.SSLError as error:
        return f"the TRACKER_TLS_* files are unusable ({error.reason}); check that the key is the certificate's"
    context.set_alpn_protocols(["h2"])
    shaken = False
    try:
        with (
            socket.create_connection(endpoint, _HANDSHAKE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=name) as secured,
        ):
            shaken = True
            if secured.recv(1) and wanted:  # A server that accepts us sends its HTTP/2 settings.
                return None
    except ssl.SSLCertVerificationError as error:
        if wanted:
            return f"its certificate was not accepted ({error.verify_message}); check TRACKER_TLS_CA and the address"
    except (ssl.SSLError, ConnectionResetError):
        if not shaken:
            return None
    except OSError:
        return None
    if not wanted:
        return "the tracker uses TLS with a certificate of its own; set TRACKER_TLS_CA"
    if cert:
        return "the tracker did not accept TRACKER_TLS_CERT; it must be signed by the tracker's --tls-ca"
    return "the tracker wants a client certificate; set TRACKER_TLS_CERT and TRACKER_TLS_KEY"
