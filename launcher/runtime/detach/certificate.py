"""The key and the self-signed certificate of one detached run. The standard library can use them, but not make them."""

from __future__ import annotations

import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Credentials(NamedTuple):
    """A private key and its certificate, both as PEM."""

    key: str
    certificate: str


def make_credentials() -> Credentials:
    """Make a new key, and a certificate for it.

    It is valid at any date, since hosts' clocks may be wrong, and is trusted by that run alone.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "launch")])
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    pem = serialization.Encoding.PEM
    return Credentials(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
        certificate.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
    )
