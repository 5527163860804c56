"""Notes in the keys folder of how far a ledger had come, by which a lost or an older one is told from the real one.

A note is an empty file, whose name says it all. So writers need no lock, and none can replace a note with an older one.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spanseal.errors import LedgerUnavailable
from spanseal.evidence.checkpoints import Head
from spanseal.evidence.merkle import earlier_root
from spanseal.files import sync
from spanseal.ledger.location import Location
from spanseal.ledger.records import Records

_NAME = re.compile(r"seen-([0-9a-f]{16})-(\d+)-(\d+)-([0-9a-f]{64})")


class Note(NamedTuple):
    generation: int  # That of the ledger's last `restored`, or 0. A later one voids the note.
    size: int
    root: str


class Heads:
    """The notes on one location."""

    def __init__(self, location: Location, folder: Path) -> None:
        self.folder = folder.absolute()
        self.name = location.database(writable=False).name
        # A link can be deleted, and a file can be reached through several. So both of a file's paths count.
        path = location.path
        places = {os.path.abspath(path), os.path.realpath(path)} if path else {self.name}  # noqa: PTH100
        self._places = {hashlib.sha256(os.fsencode(place)).hexdigest()[:16] for place in places}
        self._held: set[Note] = set()  # Those that the ledger is known to extend.
        self._listed: tuple[list[str], dict[str, Note]] = [], {}  # The folder's names when last read, and its notes.

    def notes(self) -> dict[str, Note]:
        """By file name."""
        try:
            names = os.listdir(self.folder)  # noqa: PTH208 - before a synced commit
        except OSError:
            return {}
        if names != self._listed[0]:
            found = (match for name in names if (match := _NAME.fullmatch(name)) and match[1] in self._places)
            self._listed = names, {match[0]: Note(int(match[2]), int(match[3]), match[4]) for match in found}
        return self._listed[1]

    def lost(self) -> LedgerUnavailable:
        return LedgerUnavailable(
            f"The ledger {self.name} is missing, although the keys folder {self.folder} has been used with it. A new "
            "one would lack its halts, limits and used approvals. Put it back, or accept the loss with `spanseal "
            "restored`. To start afresh after a trial, delete the keys folder too."
        )

    def unseen(self) -> set[Note]:
        return set(self.notes().values()) - self._held

    def require(self, notes: set[Note], records: Records, head: Head, generation: int) -> None:
        """Raises unless the log has all that these notes saw, or a `restored` has come since."""
        for note in notes:
            if note.generation >= generation and note.size and not _extends(records, head, note):
                raise LedgerUnavailable(
                    f"The ledger {self.name} has gone back: its log of {head.size:,} events does not extend the "
                    f"{note.size:,} that its keys folder has seen. It may lack halts, and have approvals that were "
                    "used since. Put the newer ledger back, or accept this one with `spanseal restored`."
                )
        self._held = (self._held & set(self.notes().values())) | notes

    def blind_spot(self) -> str | None:
        """What this copy of the folder cannot detect, if it is not kept up to date."""
        if os.access(self.folder, os.W_OK):
            return None
        seen = max(self.notes().values(), default=None)
        unseen = f"a backup from after event {seen.size:,}" if seen else "a lost ledger or a restored backup"
        return f"This user cannot write the keys folder {self.folder}, so its workers cannot detect {unseen}."

    def note(self, head: Head, generation: int) -> None:
        """For a head that is on disk. A folder that cannot be written is left as it is, which `status` reports."""
        new = Note(generation, head.size, head.root.hex())
        self._held.add(new)
        with suppress(OSError):
            for place in self._places:
                (self.folder / "-".join(map(str, ("seen", place, *new)))).touch(0o644)
            sync(self.folder)
            for name, note in self.notes().items():
                if note[:2] < new[:2]:
                    (self.folder / name).unlink(missing_ok=True)
                    self._held.discard(note)


def _extends(records: Records, head: Head, note: Note) -> bool:
    root = earlier_root(note.size, head.size, head.root, records.subtree) if note.size <= head.size else None
    return root == bytes.fromhex(note.root)
