"""Certificates and keys as people save them."""

import os


def read_pem(path: str, origin: str) -> bytes:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(1 << 22)
    except OSError as error:
        raise ValueError(f"Cannot read {origin} {path}: {error.strerror}") from None
    if "-----BEGIN " not in text:
        raise ValueError(f"{origin} {path} is not in PEM format")
    return "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip()).encode()
