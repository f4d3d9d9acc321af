"""The key and the certificates that follow from a token. Only a job that leaves its machine loads this module.

Whoever has a token can work out its key, and nobody else. So a tracker that shows the token's certificate has proven
that it knows the token, before the caller has sent anything. Each token has a key of its own, and a caller trusts only
its own token's. The holder of one token therefore cannot pass for the tracker with the holder of another.
"""

import datetime
import functools
import hmac

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from worker._common.tokens import NO_AUTH

_LONG_TOKEN = 32
_SEED_BYTES = 31  # Any such number is a valid P-256 key, once 1 is added.
# No clock may matter: a key is worth something for exactly as long as its token is.
_FROM, _UNTIL = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)
_PEM = serialization.Encoding.PEM


def name_of(token: str) -> str:
    """The caller asks for it in clear, by SNI, and the tracker picks the certificate by it."""
    return f"t{_derived(token, b'name').hex()[:32]}.tracker.invalid"


@functools.lru_cache(16)
def authority_of(token: str) -> bytes:
    """The self-signed certificate that a caller pins."""
    return _certificate(_key_of(token), name_of(token), is_authority=True)


@functools.lru_cache(16)
def pair_of(token: str) -> tuple[bytes, bytes]:
    """The tracker's key, and a certificate from that authority. Signatures are random, so no two could be equal."""
    key = _key_of(token)
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret, _certificate(key, name_of(token), is_authority=False)


def _certificate(key: ec.EllipticCurvePrivateKey, name: str, is_authority: bool) -> bytes:
    issuer = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, name)])
    subject = issuer if is_authority else x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    serial = 2 if is_authority else 1
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, _FROM, _UNTIL)
    purpose = x509.BasicConstraints(True, 0) if is_authority else x509.SubjectAlternativeName([x509.DNSName(name)])
    return builder.add_extension(purpose, critical=is_authority).sign(key, hashes.SHA256()).public_bytes(_PEM)


def _key_of(token: str) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(1 + int.from_bytes(_derived(token, b"key")[:_SEED_BYTES], "big"), ec.SECP256R1())


def _derived(token: str, purpose: bytes) -> bytes:
    return hmac.digest(_stretched(token), b"cluster-tracker tls " + purpose, "sha256")


@functools.lru_cache(16)
def _stretched(token: str) -> bytes:
    """Whoever has seen a name can test guesses against it. A short token may be guessable, so each is made costly."""
    if len(token) >= _LONG_TOKEN or token == NO_AUTH:
        return token.encode()
    return Scrypt(b"cluster-tracker", length=32, n=2**14, r=8, p=1).derive(token.encode())
