"""What outsiders vouch for: how far a log is witnessed, and by when its events existed.

1. Each cosigned or stamped head belongs to the same history as the head that is being verified.
2. It counts as witnessed if the auditor's policy names its log and a quorum cosigned it, and as stamped if
   an authority that the auditor trusts stamped it. Anyone else's word is passed over.
3. The events' own dates are held against those times, and against each other.
4. Whoever was asked for must cover the last event. Otherwise leaving the proofs out would pass.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509

from spanseal.audit.text import counted, read_text
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Verified
from spanseal.audit.witnesses.dates import Dates, Sighting
from spanseal.errors import BadInput, Invalid
from spanseal.evidence import bundles
from spanseal.evidence.canonical import Json
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.events import timestamp
from spanseal.evidence.merkle import extends
from spanseal.evidence.times import in_utc
from spanseal.evidence.timestamps import parse_certificates, stamped_at
from spanseal.evidence.witnesses import WitnessPolicy
from spanseal.ledger.state import witnessed
from spanseal.ledger.state.witnessed import Attested

MAX_FILE_BYTES = 1_000_000
MAX_CHECKED_HEADS = 1024  # Of a ledger, which may hold one for every minute.
_COSIGNED = re.compile(rf"({bundles.WITNESSED}(0|[1-9][0-9]{{0,17}})){re.escape(bundles.COSIGNED)}")
_HEARD = "Asked just now, a quorum has seen no event that the ledger lacks."
_NOT_HEARD = "No quorum could be asked just now, so later events that were cut off would not show."
_STAMP_ADVICE = (
    "Check that --tsa-cert holds the authority's chain up to its root. "
    "If it does, have the operator run `spanseal checkpoint --tsa`, and take a fresh copy."
)


def read_witnesses(path: Path) -> WitnessPolicy:
    return WitnessPolicy.parse(read_text(path, MAX_FILE_BYTES), str(path))


class Outsiders(NamedTuple):
    """Whose word the auditor takes. Like the trusted keys, that never comes from the evidence."""

    witnesses: WitnessPolicy | None = None
    authorities: Sequence[x509.Certificate] = ()

    @classmethod
    def of(cls, witnesses: WitnessPolicy | None, chains: Iterable[Path]) -> Self:
        if witnesses and witnesses.quorum == "none":
            raise BadInput("With `quorum none`, --witnesses would check nothing. Name a witness or a group there.")
        parsed = (parse_certificates(read_text(path, MAX_FILE_BYTES), str(path)) for path in chains)
        return cls(witnesses, [certificate for chain in parsed for certificate in chain])


class Witnessing:
    """Show it the verified events with `add`, in the log's order, and then `conclude`."""

    def __init__(self, heads: Iterable[Attested], origin: str, outsiders: Outsiders) -> None:
        """Each of `heads` is already known to be a head of this log."""
        self._origin, self._outsiders = origin, outsiders
        self._witnessed: list[Sighting] = []
        self._stamped: list[Sighting] = []
        self._unchecked: dict[str, None] = {}
        self._other_log = False
        for attested in heads:
            self._weigh(attested)
        self._dates = Dates(self._witnessed + self._stamped)
        self.add = self._dates.add

    @classmethod
    def of_files(cls, files: Mapping[str, bytes], head: Head, outsiders: Outsiders) -> Self:
        return cls(sorted(_in_files(files, head)), head.origin, outsiders)

    @classmethod
    def of_ledger(cls, audit: LedgerAudit, outsiders: Outsiders, seqs: Sequence[int]) -> Self:
        """`seqs` are the events that matter, in order."""
        if not any(outsiders):
            return cls((), audit.head.origin, outsiders)
        newest = witnessed.latest(audit.records)
        heads = {*witnessed.around(audit.records, seqs, MAX_CHECKED_HEADS), *filter(None, [newest])}
        return cls((require_held(audit, attested) for attested in sorted(heads)), audit.head.origin, outsiders)

    @property
    def witnessed_size(self) -> int:
        return _size(self._witnessed)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._dates.warnings

    def existed_by(self, seq: int) -> datetime | None:
        sightings = self._witnessed + self._stamped
        return _earliest(sightings, seq) if sightings and seq <= _size(sightings) else None

    def conclude(self, verified: Verified, last_seq: int, *, live: bool = False, heard: bool = False) -> Verified:
        """Raises `Invalid` unless each kind of outsider that was asked for covers `last_seq`.

        The newest events of a `live` ledger always wait for their turn. But so, it seems, do rewritten ones. They
        are only a warning once a quorum was `heard` to say that it has seen nothing which the ledger lacks.
        """
        policy, notes, warnings = self._outsiders.witnesses, [], []
        details: Json = {}

        def reach(sightings: list[Sighting], how: str, may_wait: bool, advice: str) -> tuple[int, str]:
            size = min(_size(sightings), last_seq)
            shortfall = f"Not yet {how}: {counted(last_seq - size, 'event')} of the log, up to event {last_seq:,}."
            if not sightings or (size < last_seq and not may_wait):
                raise Invalid(f"{shortfall}{'' if sightings else ' No proof counts.'} {advice}")
            if size < last_seq:
                warnings.append(shortfall)
            return size, f"its first {counted(size, 'event')} by {in_utc(_earliest(sightings, size))}"

        if policy:
            size, held = reach(self._witnessed, "witnessed", heard, self._witness_advice(live))
            notes.append(f"Witnessed: the log {self._origin} held {held}.")
            if not policy.logs:
                notes.append("The witnesses' file has no `log` line, so a log begun afresh would pass too.")
            if live and heard:
                notes.append(_HEARD)
            elif live:  # Without URLs, the auditor chose not to ask.
                (warnings if any(each.url for each in policy.witnesses.values()) else notes).append(_NOT_HEARD)
            details |= {"witnessed_events": size, "unwitnessed_events": last_seq - size}
        if self._outsiders.authorities:
            size, held = reach(self._stamped, "time-stamped", live, _STAMP_ADVICE)
            alone = "" if policy else " A time stamp alone rules out no fork: that takes --witnesses."
            notes.append(f"Time-stamped: the log held {held}.{alone}")
            details |= {"stamped_events": size}
        when = self.existed_by(last_seq)
        return replace(
            verified,
            notes=(*verified.notes, *notes, *self._unchecked),
            warnings=(*verified.warnings, *warnings, *self.warnings),
            details=verified.details | details | ({"existed_by": when and timestamp(when)} if details else {}),
        )

    def _weigh(self, attested: Attested) -> None:
        note, (policy, authorities) = attested.parse(), self._outsiders
        if not policy:
            if len(note.signatures) > 1:
                self._unchecked["It carries cosignatures, which were not checked. Pass --witnesses."] = None
        elif not policy.names_signer_of(attested.note):
            self._other_log = True
        elif when := policy.met_at(policy.cosigned(note)):
            self._witnessed.append(Sighting(attested.size, when))
        if attested.stamp and not authorities:
            self._unchecked["It carries a time stamp, which was not checked. Pass --tsa-cert."] = None
        elif attested.stamp and (when := stamped_at(attested.stamp, note.head, authorities)):
            self._stamped.append(Sighting(attested.size, when))

    def _witness_advice(self, live: bool) -> str:
        if self._other_log:
            return (
                f"No `log` line names the key that signed a checkpoint of {self._origin}. After a key rotation, add "
                "the new key. Under another name, it is not the log that you know."
            )
        again = "verify again, with the witnesses' URLs in the file if it is in use" if live else "export again"
        return (
            f"Have the operator run `spanseal checkpoint --witnesses`, and {again}. Witnesses refuse a rewritten log."
        )


def require_held(audit: LedgerAudit, attested: Attested) -> Attested:
    if attested.parse().head != Head(audit.head.origin, attested.size, audit.root_at(attested.size)):
        raise Invalid(_rewritten(attested.size))
    return attested


def _in_files(files: Mapping[str, bytes], head: Head) -> Iterator[Attested]:
    for match in filter(None, map(_COSIGNED.fullmatch, files)):
        try:
            attested = Attested(int(match[2]), files[match[0]].decode(), files.get(match[1] + bundles.STAMP))
            proof = [base64.b64decode(line, validate=True) for line in files[match[1] + bundles.CONSISTENCY].split()]
        except (KeyError, ValueError):
            raise Invalid(f"{match[0]} is malformed, or its consistency proof is missing or malformed.") from None
        old, new = sorted((attested.parse().head, head), key=lambda each: each.size)
        if old.origin != new.origin or not extends(new.root, new.size, old.root, old.size, proof):
            raise Invalid(_rewritten(attested.size))
        yield attested


def _rewritten(size: int) -> str:
    return f"The log's first {size:,} events are not the ones that were cosigned or stamped: it was rewritten."


def _size(sightings: Iterable[Sighting]) -> int:
    return max((sighting.size for sighting in sightings), default=0)


def _earliest(sightings: Iterable[Sighting], seq: int) -> datetime:
    return min(sighting.at for sighting in sightings if sighting.size >= seq)
