"""What earlier releases really wrote. tests/golden/write.py tells the story, by the ledger version of each."""

import io
import json
import shutil
import string
import zipfile
from datetime import UTC, datetime
from types import SimpleNamespace

import psycopg

from support.world import ROOT

VERSIONS = (1, 2)
MARKERS = ("format", "schema", "event_type", "/kind")  # A verifier refuses a value of these that it does not know.
SOON_AFTER = datetime(2026, 3, 2, 9, 45, tzinfo=UTC)


def folder(version):
    return ROOT / "tests" / "golden" / f"version-{version}"


def restore(world, version, time_machine, name=None):
    """Gives the world a golden ledger with its files, and moves the clock there. Returns what its host saved."""
    time_machine.move_to(SOON_AFTER, tick=True)
    source = folder(version) / (name or ("sqlite" if world.location.path else "postgres"))
    shutil.copytree(source, world.folder, dirs_exist_ok=True)
    for path in (world.keys, *world.keys.iterdir()):  # Git keeps no such modes.
        path.chmod(0o700 if path.is_dir() else 0o600)
    if world.location.path:
        (world.folder / "ledger.sqlite").rename(world.ledger)
    else:
        with psycopg.connect(world.ledger) as connection:
            connection.execute((source / "ledger.sql").read_text())
    return SimpleNamespace(version=version, **json.loads((source / "saved.json").read_text()))


def shape(bundle):
    """What a reader of the bundle can rely on: its files, their fields and those fields' types, and the markers."""

    def fields(value, path):
        if value is not None:
            yield path, value if path.endswith(MARKERS) else type(value).__name__
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
                yield from fields(item, f"{path}/{key.lstrip(string.digits)}")  # Proofs are listed by seq.

    found = set()
    with zipfile.ZipFile(bundle) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            documents = io.BytesIO(data) if name.endswith(".jsonl") else [data] if name.endswith(".json") else []
            found |= {(name, "file"), *(each for text in documents for each in fields(json.loads(text), name))}
    return found
