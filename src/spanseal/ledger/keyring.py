"""The keys folder: signing keys, their public halves, the key for warrants, and the secret behind every salt."""

import hashlib
import hmac
import os
import secrets
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from spanseal.errors import BadInput, Invalid, LedgerUnavailable
from spanseal.evidence.commitments import Salts
from spanseal.evidence.signing import Ed25519Signer, PublicKey, Signer
from spanseal.evidence.warrants import WarrantKey
from spanseal.files import replacing, sync

CURRENT_KEY_FILE = "public-key.pem"
SECRET_FILE = "commitment.secret"  # noqa: S105
MIN_SECRET_BYTES = 16
_REMEMBERED_KEYS = 256  # A call asks for the same few several times.
_NONCE_BYTES = 12


class MissingKey(LedgerUnavailable):
    """The folder lacks a file, or a retired key no longer signs. Such a key holds up only its own decisions."""


def read_public_key(path: Path) -> PublicKey:
    try:
        return PublicKey(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def public_keys_in(folder: Path | None) -> list[PublicKey]:
    return [read_public_key(path) for path in sorted(folder.glob("*.pem"))] if folder else []


def _derive(keyed: hmac.HMAC, purpose: str) -> bytes:
    derived = keyed.copy()
    derived.update(purpose.encode("utf-8", "surrogatepass"))
    return derived.digest()


class Secret:
    """The folder's one symmetric secret, and the keys derived from it."""

    def __init__(self, value: bytes) -> None:
        self.derive = lru_cache(_REMEMBERED_KEYS)(partial(_derive, hmac.new(value, digestmod="sha256")))
        self.is_weak = len(value) < MIN_SECRET_BYTES
        self._salts = hmac.new(self.derive("salts"), digestmod="sha256")
        self._cipher = self.derive("held values")

    def salts(self, seed: bytes) -> Salts:
        return Salts(self._salts, seed)

    def encrypt(self, owner: str, data: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher_of(owner).encrypt(nonce, data, None)

    def decrypt(self, owner: str, sealed: bytes) -> bytes:
        try:
            return self._cipher_of(owner).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        except (InvalidTag, TypeError, ValueError):
            raise Invalid("A value held in the ledger was altered.") from None

    def _cipher_of(self, owner: str) -> AESGCM:
        """A key per row, so that a value cannot be moved to another row and random nonces never run short."""
        return AESGCM(hmac.digest(self._cipher, owner.encode(), "sha256"))


class Keyring:
    """Signers come from the folder, or from the host for keys held elsewhere."""

    def __init__(self, folder: Path, signers: Sequence[Signer] = ()) -> None:
        self.folder = folder.absolute()
        self._given = signers
        self._signers = {signer.public_key.key_id: signer for signer in signers}
        self._warrant_key: WarrantKey | None = None

    def signer(self, key_id: str) -> Signer:
        if key_id not in self._signers:
            path = self._path(key_id, ".key")
            try:
                signer = Ed25519Signer.from_pem(self._read(path, f"the private key {key_id}"))
            except BadInput as error:
                raise LedgerUnavailable(f"{path}: {error}") from None
            if signer.public_key.key_id != key_id:
                raise LedgerUnavailable(f"{path} does not hold the key {key_id}, which the ledger uses.")
            self._signers[key_id] = signer
        return self._signers[key_id]

    def fault(self, key_id: str) -> str | None:
        """Why the key does not sign just now. The signature of the trial is thrown away."""
        try:
            self.signer(key_id).sign(hashlib.sha256(b"spanseal tries a key").digest())
        except LedgerUnavailable as error:
            return str(error)
        except Exception as error:
            return f"The signer of {key_id} failed ({type(error).__name__})."
        return None

    def public_key(self, key_id: str) -> PublicKey:
        """A key that this folder vouches for. The ledger's own list of keys is not to be trusted."""
        path = self._path(key_id, ".pem")
        if key_id not in self._signers and path.exists():
            return read_public_key(path)
        return self.signer(key_id).public_key

    def secret(self) -> Secret:
        text = self._read(self.folder / SECRET_FILE, "the ledger's commitment secret")
        return Secret(text.strip())

    def set_up(self) -> Signer:
        """Makes whatever a new ledger lacks, and returns its first signer."""
        if not self.folder.exists():  # One that is there already may hold other things.
            self._write(self.folder / ".gitignore", b"*\n", 0o644)
        if not (self.folder / SECRET_FILE).exists():
            self._write(self.folder / SECRET_FILE, secrets.token_hex(32).encode() + b"\n", 0o600)
        if self.secret().is_weak:
            raise LedgerUnavailable(
                f"{self.folder / SECRET_FILE} is empty or shorter than {MIN_SECRET_BYTES} bytes, so arguments could be "
                "guessed from the ledger alone. Delete the file to have a secret made. No ledger was made."
            )
        current = self.folder / CURRENT_KEY_FILE
        if current.exists() and not self._given:
            return self.signer(read_public_key(current).key_id)
        signer = self._given[0] if self._given else self.make_key()
        self.make_current(signer.public_key)
        return signer

    def make_key(self) -> Signer:
        signer = Ed25519Signer()
        self._write(self._path(signer.public_key.key_id, ".key"), signer.private_pem(), 0o600)
        self.add_public_key(signer.public_key)
        return signer

    def warrant_key(self, key_id: str | None) -> WarrantKey | None:
        """Without an id, any that is here. It has no `.pem` file, which would make it trusted for the ledger."""
        if self._warrant_key and self._warrant_key.key_id == key_id:
            return self._warrant_key
        path = self.warrant_path(key_id) if key_id else min(self.folder.glob("warrant-*.secret"), default=None)
        if path is None or not os.path.lexists(path):
            return None
        with suppress(ValueError):
            seed = bytes.fromhex(self._read(path, "the key for warrants").decode("utf-8-sig"))
            if self.warrant_path((key := WarrantKey(Ed25519PrivateKey.from_private_bytes(seed))).key_id) == path:
                self._warrant_key = key
                return key
        raise MissingKey(f"{path} does not hold the key for warrants that its name says. Restore it.")

    def make_warrant_key(self) -> WarrantKey:
        key = WarrantKey(private := Ed25519PrivateKey.generate())
        self._write(self.warrant_path(key.key_id), private.private_bytes_raw().hex().encode() + b"\n", 0o600)
        return key

    def warrant_path(self, key_id: str) -> Path:
        return self._path(f"warrant-{key_id}", ".secret")

    def add_public_key(self, key: PublicKey) -> None:
        self._write(self._path(key.key_id, ".pem"), key.pem, 0o644)

    def make_current(self, key: PublicKey) -> None:
        self.add_public_key(key)
        self._write(self.folder / CURRENT_KEY_FILE, key.pem, 0o644)

    def has_private_key(self, key_id: str) -> bool:
        return key_id in self._signers or self._path(key_id, ".key").exists()

    def _path(self, key_id: str, suffix: str) -> Path:
        # The id comes from the ledger, so it must not be able to leave the folder.
        return self.folder / ("".join(c if c.isalnum() else "-" for c in key_id) + suffix)

    def _read(self, path: Path, what: str) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise MissingKey(
                f"Cannot read {what} at {path}: {error.strerror}. Restore the ledger's own keys folder, or "
                "pass the signer of a key that is held elsewhere. No new key was made."
            ) from None

    def _write(self, path: Path, data: bytes, mode: int) -> None:
        """Whole and on disk, or not at all: evidence must not outlive its key."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path, private=True) as file:
                self._share_like_the_rest(file.fileno(), mode)
                file.write(data)
            sync(self.folder, self.folder.parent)
        except OSError as error:
            raise LedgerUnavailable(f"Cannot write {path}: {error.strerror}.") from None

    def _share_like_the_rest(self, descriptor: int, mode: int) -> None:
        """Whoever can read the keys that are here must be able to read a new one, also when root makes it."""
        if os.name != "posix":
            return
        private = not mode & stat.S_IROTH
        if model := next(
            (path for path in (*self.folder.glob("*.key"), self.folder / SECRET_FILE) if path.exists()), None
        ):
            theirs, ours = model.stat(), os.fstat(descriptor)
            mode = stat.S_IMODE(theirs.st_mode) & 0o644 if private else mode
            try:
                if (ours.st_uid, ours.st_gid) != (theirs.st_uid, theirs.st_gid):
                    os.fchown(descriptor, theirs.st_uid, theirs.st_gid)
            except PermissionError:
                if private and (ours.st_uid != theirs.st_uid or mode & stat.S_IRGRP):
                    raise LedgerUnavailable(
                        f"A new key could not be given the owner of {model}, so workers might not be able to read "
                        "it. Run this as that owner. No key was made."
                    ) from None
        os.fchmod(descriptor, mode)
