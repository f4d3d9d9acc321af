"""The tracker's side of TLS."""

import ssl
import tempfile

from tracker.options import Options
from worker._common.pem import read_pem
from worker._common.rpc import grpc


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


def credentials(options: Options) -> grpc.ServerCredentials | None:
    if not (options.tls_cert and options.tls_key and context(options)):  # gRPC would not say what is wrong.
        return None
    pair = read_pem(options.tls_key, "--tls-key"), read_pem(options.tls_cert, "--tls-cert")
    authority = read_pem(options.tls_ca, "--tls-ca") if options.tls_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
