"""Who a daemon is: a key that never leaves its memory, and the card by which others find and know it."""

import hashlib
import ipaddress
import ssl
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from ckptd.errors import printable
from ckptd.ipc.slots import new_memfd


class Card(msgspec.Struct, frozen=True):
    host: Annotated[str, msgspec.Meta(max_length=255)]
    address: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    certificate: Annotated[bytes, msgspec.Meta(min_length=1, max_length=4096)]
    """In DER."""

    def __post_init__(self) -> None:
        ipaddress.ip_address(self.address)  # a name would be looked up, with no deadline

    def __str__(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return printable(f"{self.host} ({address}:{self.port})")

    @property
    def id(self) -> str:
        """32 hex digits that differ for each start of a daemon."""
        return fingerprint(self.certificate)


def fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Identity:
    def __init__(self) -> None:
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ckptd")])
        # The key ends with the process, so dates would add nothing but a need for clocks that agree.
        dates = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *dates)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(key, SHA256())
        )
        self.certificate = certificate.public_bytes(Encoding.DER)
        self._pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        self._pem += certificate.public_bytes(Encoding.PEM)

    def context(self, other: bytes | None, *, server: bool) -> ssl.SSLContext:
        """For connections with the owner of the certificate `other`, and with no one else."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        if server:
            context.num_tickets = 0  # a resumed session shows no certificate
        if other:
            context.load_verify_locations(cadata=other)
        with open(new_memfd(b"ckptd-key"), "wb", buffering=0) as file:  # ssl takes a key only by its path
            file.write(self._pem)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
