"""Witnesses' keys, cosignatures and quorum, in the C2SP `tlog-policy` and `tlog-cosignature` formats."""

import base64
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, Self

from spanseal.errors import BadInput, Invalid
from spanseal.evidence.checkpoints import COSIGNING_KEY, Note, NoteKey, UnknownKeyType, open_checkpoint

MAX_POLICY_LINES = 200  # Comments aside. The format asks for room for 32 logs, witnesses and groups each.
_LAST_SECOND = 253_402_300_799  # Of the year 9999.
_FORMS = "`log KEY`, `witness NAME KEY [URL]`, `group NAME all|any|NUMBER MEMBER...` or `quorum NAME`"


class Witness(NamedTuple):
    name: str  # The policy's own name for it.
    key: NoteKey
    url: str | None

    def cosignature(self, note: Note) -> tuple[datetime, str] | None:
        """When it cosigned this checkpoint, and the line that says so."""
        for name, stamp in note.signatures:
            seconds = int.from_bytes(stamp[4:12])
            if (name, stamp[:4]) == (self.key.name, self.key.key_hash) and len(stamp) == 76:
                message = f"cosignature/v1\ntime {seconds}\n{note.text}".encode()
                if seconds <= _LAST_SECOND and self.key.public_key.signed(message, stamp[12:]):
                    return datetime.fromtimestamp(seconds, UTC), f"— {name} {base64.b64encode(stamp).decode()}\n"
        return None


class WitnessPolicy:
    """Which logs and witnesses count, and which of the witnesses make a quorum."""

    def __init__(self) -> None:
        self.logs: list[NoteKey] = []
        self.witnesses: dict[str, Witness] = {}
        self.uncounted: dict[str, str] = {}  # Witnesses whose keys cannot be checked, each with a sentence on that.
        self.quorum = ""
        self._groups: dict[str, tuple[int, list[str]]] = {}  # Each after its members.

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        policy, lines = cls(), 0
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            try:
                if (words := line.split()) and not words[0].startswith("#"):
                    if (lines := lines + 1) > MAX_POLICY_LINES:
                        raise BadInput(f"The file has more than the limit of {MAX_POLICY_LINES} definitions.")
                    policy._define(words)
            except BadInput as error:
                raise BadInput(f"{source}:{number}: {error}") from None
        if not policy.quorum:
            raise BadInput(f"{source}: it has no quorum. End it with `quorum NAME`, naming a witness or a group.")
        if not policy.is_met_by(policy.witnesses):
            raise BadInput(f"{source}: {' '.join(policy.uncounted.values())} The others make no quorum.")
        return policy

    def is_met_by(self, witnesses: Container[str]) -> bool:
        met = {"none", *(name for name in self.witnesses if name in witnesses)}
        for name, (needed, members) in self._groups.items():
            if len(met.intersection(members)) >= needed:
                met.add(name)
        return self.quorum in met

    def met_at(self, times: Mapping[str, datetime]) -> datetime | None:
        """The first moment at which those who had cosigned made a quorum."""
        return next(
            (now for now in sorted(times.values()) if self.is_met_by([name for name in times if times[name] <= now])),
            None,
        )

    def cosigned(self, note: Note) -> dict[str, datetime]:
        return {name: found[0] for name, witness in self.witnesses.items() if (found := witness.cosignature(note))}

    def names_signer_of(self, note: str) -> bool:
        """A policy without `log` lines leaves the log to its reader."""
        for log in self.logs:
            with suppress(Invalid):
                if open_checkpoint(note, [log.public_key]).origin == log.name:
                    return True
        return not self.logs

    def _define(self, words: list[str]) -> None:
        if any(word.startswith("#") for word in words):
            raise BadInput("A comment needs a line of its own.")
        match words:
            case ["log", text] | ["log", text, _]:
                key = NoteKey.parse(text)
                if key.kind == COSIGNING_KEY:
                    raise BadInput("This is a witness's key. `spanseal keys vkey` prints the log's.")
                self.logs.append(self._unused(key))
            case ["witness", name, text, *url] if len(url) <= 1:
                self._define_witness(self._new(name), text, url[0] if url else None)
            case ["group", name, threshold, *members] if members:
                self._define_group(self._new(name), threshold, [*map(self._known, members)])
            case ["quorum", name]:
                if self.quorum:
                    raise BadInput("This is a second quorum. Join the two in a group.")
                self.quorum = name if name == "none" else self._known(name)
            case _:
                raise BadInput(f"Expected {_FORMS}.")

    def _define_witness(self, name: str, text: str, url: str | None) -> None:
        try:
            key = NoteKey.parse(text)
        except UnknownKeyType as unknown:  # Such as ML-DSA. Leaving a witness out can only make a quorum harder.
            self.uncounted[name] = (
                f"The witness {name} is not counted: this release cannot check its key, of type {unknown.kind:#04x}."
            )
            return
        if key.kind != COSIGNING_KEY:
            raise BadInput("This is not a cosigning key, of type 0x04. Ask the witness for its verifier key.")
        self.witnesses[name] = Witness(name, self._unused(key), url)

    def _define_group(self, name: str, threshold: str, members: list[str]) -> None:
        needed = {"any": 1, "all": len(members)} | {str(number): number for number in range(1, len(members) + 1)}
        if threshold not in needed:
            raise BadInput(f"After the group's name, put all, any, or a number from 1 to {len(members)}.")
        listed = members + [member for _, others in self._groups.values() for member in others]
        if len(set(listed)) != len(listed):
            raise BadInput("A witness or group can be a member only once, or it would count twice.")
        self._groups[name] = (needed[threshold], members)

    def _is_defined(self, name: str) -> bool:
        return name in self.witnesses or name in self.uncounted or name in self._groups

    def _new(self, name: str) -> str:
        if name == "none" or self._is_defined(name):
            raise BadInput(f"The name {name} is taken. Choose another.")
        return name

    def _known(self, name: str) -> str:
        if not self._is_defined(name):
            raise BadInput(f"No witness or group above this line is named {name}.")
        return name

    def _unused(self, key: NoteKey) -> NoteKey:
        listed = [witness.key for witness in self.witnesses.values()] + self.logs
        if any(other.data == key.data for other in listed):
            raise BadInput("This key is already listed. Remove one of the two lines.")
        return key
