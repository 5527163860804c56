"""Keys and signatures, under the algorithm names and key ids that LoopGrid's verifier expects."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, Self

import nacl.bindings
import nacl.exceptions
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from spanseal.errors import BadInput, LedgerUnavailable

ED25519 = "Ed25519"
ECDSA_P256 = "ECDSA_SHA_256"


class PublicKey:
    """An Ed25519 or ECDSA P-256 public key, read from PEM."""

    def __init__(self, pem: bytes) -> None:
        if pem.count(b"PUBLIC KEY-----") > 2:  # The library would read the first, and pass over the rest.
            raise BadInput("This holds more than one public key. Give each in a file of its own.")
        try:
            key = serialization.load_pem_public_key(pem)
        except (ValueError, UnsupportedAlgorithm):
            raise BadInput(
                "This is not a public key in PEM form. Give one such as public-key.pem from the keys folder: not a "
                "private key, and not saved as UTF-16."
            ) from None
        self.pem = key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        self._curve_key: ec.EllipticCurvePublicKey | None = None
        if isinstance(key, ed25519.Ed25519PublicKey):
            self.algorithm = ED25519
            self.raw = key.public_bytes_raw()
            self.key_id = "ed25519:" + hashlib.sha256(self.raw).hexdigest()[:16]
        elif isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1):
            self.algorithm = ECDSA_P256
            self.raw = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
            # LoopGrid gives every ECDSA key this prefix, wherever the key is held.
            self.key_id = "aws-kms:" + hashlib.sha256(self.pem).hexdigest()[:16]
            self._curve_key = key
        else:
            raise BadInput("The key is neither Ed25519 nor ECDSA P-256.")

    def signed(self, message: bytes, signature: bytes) -> bool:
        """Whether this key made `signature`. For ECDSA, `message` is a SHA-256 digest."""
        try:
            if self._curve_key:
                self._curve_key.verify(signature, message, ec.ECDSA(utils.Prehashed(hashes.SHA256())))
                return True
            return nacl.bindings.crypto_sign_open(signature + message, self.raw) == message
        except (InvalidSignature, nacl.exceptions.CryptoError, ValueError):
            return False


class Signer(Protocol):
    """Holds one private key. It is called by one thread at a time, unless it has a `concurrency` above 1."""

    @property
    def public_key(self) -> PublicKey: ...

    def sign(self, message: bytes) -> bytes:
        """Ed25519 signs `message` itself. ECDSA is given a SHA-256 digest and returns DER."""


def sign_all(wanted: Sequence[tuple[Signer, bytes]]) -> list[bytes]:
    """As many at once as each of the signers takes."""
    if (lanes := min(getattr(signer, "concurrency", 1) for signer, _ in wanted)) > 1:
        pool = ThreadPoolExecutor(lanes, "spanseal-signer")
        try:
            with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
                return list(pool.map(lambda each: each[0].sign(each[1]), wanted))
        finally:
            pool.shutdown(cancel_futures=True)
    return [signer.sign(message) for signer, message in wanted]


class Ed25519Signer:
    """A key in this process. It signs with libsodium, which is faster than OpenSSL at Ed25519."""

    def __init__(self, key: ed25519.Ed25519PrivateKey | None = None) -> None:
        self._key = key or ed25519.Ed25519PrivateKey.generate()
        _, self._secret = nacl.bindings.crypto_sign_seed_keypair(self._key.private_bytes_raw())
        pem = self._key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        self.public_key = PublicKey(pem)

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        try:
            key = serialization.load_pem_private_key(pem, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, ed25519.Ed25519PrivateKey):
            raise BadInput("This is not an unencrypted Ed25519 private key in PEM form.")
        return cls(key)

    def private_pem(self) -> bytes:
        return self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())

    def sign(self, message: bytes) -> bytes:
        return nacl.bindings.crypto_sign(message, self._secret)[: nacl.bindings.crypto_sign_BYTES]


class P256Signer:
    """An ECDSA P-256 key held elsewhere, such as in a KMS or an HSM.

    The public key is PEM, as text or bytes, or DER, or an uncompressed point. `sign_digest` takes a 32-byte SHA-256
    digest, and returns the signature as DER or as the 64 bytes of r and s. Up to `concurrency` threads call it at once.
    """

    def __init__(
        self, public_key_pem: bytes | str, sign_digest: Callable[[bytes], bytes], *, concurrency: int = 1
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise BadInput("concurrency must be a positive integer.")
        self.concurrency = concurrency
        self.public_key = PublicKey(_as_pem(public_key_pem))
        if self.public_key.algorithm != ECDSA_P256:
            raise BadInput("P256Signer needs the public half of an ECDSA P-256 key.")
        self._sign_digest = sign_digest

    def sign(self, message: bytes) -> bytes:
        key_id = self.public_key.key_id
        try:
            signature = bytes(self._sign_digest(message))
        except Exception as error:
            raise LedgerUnavailable(f"The signer of {key_id} failed ({type(error).__name__}).") from error
        # One bad signature would spoil the ledger for good, so none is stored unchecked.
        if self.public_key.signed(message, signature):
            return signature
        der = utils.encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:64]))
        if len(signature) == 64 and self.public_key.signed(message, der):
            return der
        raise LedgerUnavailable(
            f"The signer did not return a signature by {key_id} of the digest, as DER or as r and s. "
            "Check that it uses that key, and does not hash the digest again."
        )


def _as_pem(given: bytes | str) -> bytes:
    try:
        data = given.encode() if isinstance(given, str) else bytes(memoryview(given))
        if b"-----BEGIN" in data:
            return data
        point = data.removeprefix(b"\x04\x41") if len(data) == 67 else data  # PKCS#11 wraps it in an OCTET STRING.
        key = (
            ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
            if len(point) == 65
            else serialization.load_der_public_key(data)
        )
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise BadInput("This is not a public key. Give it as PEM, DER or an uncompressed P-256 point.") from None
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
