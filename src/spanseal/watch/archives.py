"""Feeds a sink the events that were archived before it had taken them."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from spanseal.audit.periods.reading import Extract, open_extract
from spanseal.audit.verifying.follower import Batch, Follower, Place, place_after
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.errors import BadInput
from spanseal.evidence.merkle import subtree_ends
from spanseal.ledger.location import Location
from spanseal.watch.sink import Undelivered


class Archives:
    def __init__(self, location: Location, trust: Callable[[], Trust], paths: Sequence[Path]) -> None:
        """Opens each file, so that a wrong one is refused at the start."""
        self._location, self._trust = location, trust
        self._files: dict[Path, range] = {}
        for path in paths:
            with open_extract(path, trust()) as extract:
                self._require_ours(extract)
                self._files[path] = extract.seqs

    def start(self) -> Place:
        """Where a new sink begins: at the first event that the files or the ledger hold."""
        with self._location.read() as records:
            audit = LedgerAudit(records, self._trust())
            size = min(seqs.start for seqs in (*self._files.values(), audit.seqs)) - 1
            if size and size == audit.seqs.start - 1:
                return place_after(audit)
            return Place(audit.head.origin, size, b"".join(audit.subtree(*node) for node in subtree_ends(size)))

    def follow(self, place: Place, last_archived: int) -> Generator[Batch, None, None]:
        """The verified events after `place`, up to the end of the file that holds the next one."""
        path = next((path for path, seqs in self._files.items() if place.size + 1 in seqs), None)
        if path is None:
            raise Undelivered(
                f"Events {place.size + 1:,} to {last_archived:,} were archived before it took them. Start again with "
                "--archive FILE for each archive that holds some. `spanseal log --kind archive` lists them.",
                until="restart",
            )
        with open_extract(path, self._trust()) as extract:
            self._require_ours(extract)
            follower = Follower(place)
            while (batch := follower.read(extract)).events:
                yield batch

    def _require_ours(self, extract: Extract) -> None:
        with self._location.read() as records:
            audit = LedgerAudit(records, self._trust())
            if extract.head.origin != audit.head.origin or audit.root_at(extract.last) != extract.head.root:
                raise BadInput(f"{extract.path} holds other events than this ledger's. Name one of its own archives.")
