"""A caller's side of TLS. gRPC reports every mismatch as a closed socket, so we look for the reason ourselves."""

import os
import socket

from tracker_proto.addresses import Address
from worker._common.pem import read_pem
from worker._common.rpc import grpc
from worker._common.settings import settings

_HANDSHAKE_SECONDS = 1.0


def credentials() -> grpc.ChannelCredentials | None:
    """None unless a TLS setting is set."""
    paths = {
        "TRACKER_TLS_CA": settings.tls_ca,
        "TRACKER_TLS_KEY": settings.tls_key,
        "TRACKER_TLS_CERT": settings.tls_cert,
    }
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise ValueError("TRACKER_TLS_CERT and TRACKER_TLS_KEY go together; set both")
    pems = [read_pem(path, name) if path else None for name, path in paths.items()]
    return grpc.ssl_channel_credentials(*pems) if any(pems) else None


def mismatch(endpoint: Address, name: str) -> str | None:
    """What our TLS settings and the server's disagree about, if anything."""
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
    except (ssl.SSLError, ConnectionResetError) as error:
        if not shaken:
            speaks_plain = getattr(error, "reason", "") == "WRONG_VERSION_NUMBER"
            return "the tracker does not use TLS; unset TRACKER_TLS_CA" if wanted and speaks_plain else None
    except OSError:
        return None
    if not wanted:
        return "the tracker uses TLS; set TRACKER_TLS_CA"
    if cert:
        return "the tracker did not accept TRACKER_TLS_CERT; it must be signed by the tracker's --tls-ca"
    return "the tracker wants a client certificate; set TRACKER_TLS_CERT and TRACKER_TLS_KEY"
