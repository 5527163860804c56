"""Talks to witnesses, by C2SP `tlog-witness`, and to an RFC 3161 server. They are sent a head, and nothing else."""

import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cache, partial
from typing import NamedTuple, TypeVar

import httpx

from spanseal.audit.addresses import web_address
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.audit.witnesses.checking import require_held
from spanseal.audit.witnesses.dates import LEEWAY
from spanseal.errors import BadInput, Invalid, SpansealError
from spanseal.evidence.checkpoints import Head, Note
from spanseal.evidence.timestamps import answers, stamp_request
from spanseal.evidence.witnesses import Witness, WitnessPolicy
from spanseal.ledger.export import export_checkpoint, proof_lines
from spanseal.ledger.location import Location
from spanseal.ledger.state import witnessed
from spanseal.ledger.state.witnessed import Attested
from spanseal.ledger.writer import Writer

TIMEOUT_SECONDS = 10
MAX_REPLY_BYTES = 100_000
_TRIES = 4  # Someone else may be bringing the same witness a newer head.
_STORING_SECONDS = 0.5
_AFTER_A_FORK = "If a backup was restored, see docs/keys.md. If not, keep a copy of the ledger, and investigate."

_tls = cache(httpx.create_ssl_context)  # Making one takes longer than a request.

T = TypeVar("T")


class Unanswered(SpansealError):
    """An outsider is down, or does not know the log. That says nothing about the evidence."""


class _Overtaken(Unanswered):
    """The witness has a newer head of the same ledger."""


class Round(NamedTuple):
    attested: Attested
    cosigners: list[str]
    errors: list[Unanswered]
    is_enough: bool  # The quorum is met, and the stamp is there, as far as they were asked for.

    @property
    def failures(self) -> list[str]:
        return [str(error) for error in self.errors]


def require_addresses(policy: WitnessPolicy) -> None:
    if not (reachable := [witness.name for witness in _reachable(policy)]) or not policy.is_met_by(reachable):
        raise BadInput("The witnesses that have a URL make no quorum. Put each one's URL after its key.")


def attest(location: Location, writer: Writer, policy: WitnessPolicy | None, tsa: str | None) -> Round:
    """Has the ledger's head cosigned and stamped, and stores what came. Raises `Invalid` if the log has forked.

    No lock on the ledger is held while anyone is asked.
    """
    for _ in range(_TRIES):
        outcome = _round(location, writer, policy, tsa)
        if not any(isinstance(error, _Overtaken) for error in outcome.errors):
            break
    return outcome


def _round(location: Location, writer: Writer, policy: WitnessPolicy | None, tsa: str | None) -> Round:
    with location.read() as records:
        if newest := witnessed.latest(records):
            require_held(LedgerAudit(records, Trust()), newest)
    note = export_checkpoint(writer)
    head, witnesses = Note.parse(note).head, _reachable(policy) if policy else []

    def kept(line: str = "", stamp: bytes | None = None) -> Attested:
        """At once: until it is stored, `latest_seen` takes a witness's new head for one that the ledger has lost."""
        attested = Attested(head.size, note + line, stamp)
        writer.commit_blocking(lambda tx: witnessed.keep(tx.database, attested))
        return attested

    def cosign(witness: Witness) -> str:
        kept(line := _cosign(location, witness, note))
        return line

    asking: list[Callable[[], str | bytes | None]] = [partial(cosign, each) for each in witnesses]
    *lines, stamp = _together([*asking, lambda: kept(stamp=_stamp(tsa, head)).stamp if tsa else None])
    cosigned = {witness.name: line for witness, line in zip(witnesses, lines, strict=True) if isinstance(line, str)}
    attested = Attested(head.size, note + "".join(cosigned.values()), stamp if isinstance(stamp, bytes) else None)
    if forks := [str(error) for error in lines if isinstance(error, Invalid)]:
        raise Invalid(*forks, _AFTER_A_FORK)
    is_enough = (not policy or policy.is_met_by(cosigned)) and (not tsa or bool(attested.stamp))
    errors = [each for each in (*lines, stamp) if isinstance(each, Unanswered)]
    return Round(attested, list(cosigned), errors, is_enough)


def latest_seen(location: Location, policy: WitnessPolicy) -> dict[str, Attested]:
    """For each witness that answers, the newest head that it has seen, as the ledger stores it.

    This takes no private key, and moves no witness: each is shown only a head that it says it already has.
    Raises `Invalid` if the ledger has no record of that head, as after a fork or a rollback.
    """
    witnesses = _reachable(policy)
    results = _together([partial(_latest_seen, location, witness) for witness in witnesses])
    if forks := [str(error) for error in results if isinstance(error, Invalid)]:
        raise Invalid(*forks)
    return {witness.name: seen for witness, seen in zip(witnesses, results, strict=True) if isinstance(seen, Attested)}


def _latest_seen(location: Location, witness: Witness) -> Attested | None:
    with location.read() as records:
        attested = witnessed.latest(records)
    if not attested:
        return None
    size = attested.size
    for _ in range(_TRIES):
        if attested:
            answer = _add_checkpoint(witness, size, "", attested.note)
            if not isinstance(answer, int):
                return attested if abs(datetime.now(UTC) - answer[0]) < LEEWAY else None  # Else it may be a replay.
            size = answer
        else:
            time.sleep(_STORING_SECONDS)
        with location.read() as records:
            attested = witnessed.at(records, size)
    if attested or not size:
        return None
    raise Invalid(
        f"The witness {witness.name} has cosigned this log at event {size:,}, and the ledger has no record of that. "
        "It was cut short or rewritten, unless the answer was lost: `spanseal checkpoint --witnesses` shows which."
    )


def _cosign(location: Location, witness: Witness, note: str) -> str:
    size, old = Note.parse(note).head.size, 0  # The witness answers a wrong guess with the size that it has.
    for _ in range(_TRIES):
        with location.read() as records:
            if old > (stored := records.seal().size):
                raise Invalid(
                    f"The witness {witness.name} has seen {old:,} events of this log, and the ledger has {stored:,}: "
                    "it was cut short."
                )
            if old > size:
                break
            proof = proof_lines(old, size, records.subtree)
        if not isinstance(answer := _add_checkpoint(witness, old, proof, note), int):
            return answer[1]
        old = answer
    raise _Overtaken(f"Someone else keeps bringing the witness {witness.name} newer heads. Run only one such watch.")


def _add_checkpoint(witness: Witness, old: int, proof: str, note: str) -> tuple[datetime, str] | int:
    """The checked cosignature, or the size that the witness has in place of `old`."""
    who = f"The witness {witness.name}"
    url = f"{str(witness.url).rstrip('/')}/add-checkpoint"
    status, body = _post(who, url, f"old {old}\n{proof}\n{note}".encode(), "text/plain; charset=utf-8")
    if status == httpx.codes.OK:
        try:
            found = witness.cosignature(Note.parse(f"{Note.parse(note).text}\n{body.decode()}"))
        except (BadInput, UnicodeError):
            found = None
        if not found:
            raise Unanswered(f"{who} answered without a valid cosignature. Check its key and URL in the file.")
        return found
    known = int(body) if status == httpx.codes.CONFLICT and re.fullmatch(rb"[0-9]{1,18}\n?", body) else None
    if known is not None and known != old:
        return known
    # A conflict that names no other size is over the root: the same size, with other events.
    if status in (httpx.codes.CONFLICT, httpx.codes.UNPROCESSABLE_ENTITY) and old:
        raise Invalid(f"{who} refuses the log as forked: its first {old:,} events are not the ones that it saw.")
    if status in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND):
        raise Unanswered(f"{who} does not know this log or its key (HTTP {status}). Enrol `spanseal keys vkey` there.")
    raise Unanswered(f"{who} answered HTTP {status}. Check its URL, or try again later.")


def _stamp(url: str, head: Head) -> bytes:
    who, request = "The time-stamp server", stamp_request(head)
    status, reply = _post(who, url, request.as_bytes(), "application/timestamp-query")
    if not answers(reply, request):
        raise Unanswered(f"{who} granted no stamp (HTTP {status}). Check its URL, or try again later.")
    return reply


def _post(who: str, url: str, content: bytes, kind: str) -> tuple[int, bytes]:
    """No message holds the URL, which may hold a password."""
    headers, body, deadline = {"Content-Type": kind}, b"", time.monotonic() + TIMEOUT_SECONDS
    try:
        with httpx.stream(
            "POST", url, content=content, headers=headers, timeout=TIMEOUT_SECONDS, verify=_tls()
        ) as reply:
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > MAX_REPLY_BYTES or time.monotonic() > deadline:
                    raise Unanswered(f"{who} sent an answer that does not end. Check its URL.")
            return reply.status_code, body
    except httpx.HTTPError as error:
        raise Unanswered(f"{who} could not be reached ({type(error).__name__}). Try again later.") from None


def _reachable(policy: WitnessPolicy) -> list[Witness]:
    witnesses = [witness for witness in policy.witnesses.values() if witness.url]
    for witness in witnesses:
        try:
            web_address(str(witness.url))
        except BadInput as error:
            raise BadInput(f"The witness {witness.name}: {error}") from None
    return witnesses


def _together(calls: Iterable[Callable[[], T]]) -> list[T | Unanswered | Invalid]:
    """So that one who is slow delays no other."""

    def outcome(call: Callable[[], T]) -> T | Unanswered | Invalid:
        try:
            return call()
        except (Unanswered, Invalid) as error:
            return error

    with ThreadPoolExecutor(32) as threads:
        return list(threads.map(outcome, calls))
