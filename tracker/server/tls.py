"""The tracker's side of TLS."""

import ssl
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from tracker.options import Options
from worker._common.files import read_pem
from worker._common.rpc import grpc
from worker._common.tokens import NO_AUTH


def context(options: Options) -> ssl.SSLContext | None:
    if not (options.tls_cert and options.tls_key):
        return None
    try:
        secured = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile() as pair:  # Python reads these only from a file, and only a clean one.
            pair.write(read_pem(options.tls_cert, "--tls-cert") + read_pem(options.tls_key, "--tls-key"))
            pair.flush()
            secured.load_cert_chain(pair.name, password="")
        if options.tls_ca:
            secured.load_verify_locations(cadata=read_pem(options.tls_ca, "--tls-ca").decode())
    except ssl.SSLError as error:
        raise ValueError(
            f"The TLS files are unusable ({error.reason or 'unreadable'}); "
            "--tls-key must be the unencrypted key of --tls-cert"
        ) from None
    return secured


def by_own_files(options: Options) -> grpc.ServerCredentials | None:
    if not (options.tls_cert and options.tls_key and context(options)):  # gRPC would not say what is wrong.
        return None
    pair = read_pem(options.tls_key, "--tls-key"), read_pem(options.tls_cert, "--tls-cert")
    authority = read_pem(options.tls_ca, "--tls-ca") if options.tls_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))


def by_tokens(tokens: Callable[[], Sequence[str]], may_change: bool) -> grpc.ServerCredentials:
    """A certificate for each token. Whoever asks for none of them gets everyone's, and can then be told why."""
    from worker._common.certificates import pair_of

    def pairs() -> list[tuple[bytes, bytes]]:
        return [pair_of(token) for token in dict.fromkeys([NO_AUTH, *tokens()])]

    served = pairs()
    if not may_change:  # Otherwise every handshake would wait for the GIL.
        return grpc.ssl_server_credentials(served)

    def renewed() -> Any:
        """None keeps them."""
        nonlocal served
        earlier, served = served, pairs()
        return None if served == earlier else grpc.ssl_server_certificate_configuration(served)

    return grpc.dynamic_ssl_server_credentials(grpc.ssl_server_certificate_configuration(served), renewed)
