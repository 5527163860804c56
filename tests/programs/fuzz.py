"""Gives a command one mangled file after another: fuzz.py KIND SAMPLE ROUNDS SEED. Prints the exit statuses.

It dies at the first traceback, at an input that takes too long, or when it outgrows its memory.
The input that did it is left as `mangled`.
"""

import json
import random
import resource
import signal
import sys
import zipfile
from collections import Counter
from pathlib import Path

import yaml
from click.testing import CliRunner

from spanseal.cli.main import main
from spanseal.evidence.bundles import ATTESTATION, attested, zipped
from spanseal.ledger.keyring import Keyring, read_public_key
from spanseal.ledger.location import Location

MEMORY_BYTES = 2 << 30
CPU_SECONDS_PER_INPUT = 20

ODD_VALUES = [
    *(None, True, 0, -1, 2**63, -(2**63), 10**400, 1e308, 0.5, float("nan"), float("inf")),
    *("", " ", "*", "[", "-1", "1e999", "9" * 5000, "0s", "99999999999d", "\0", "\ud800", "\u2028", "\x1b[2J", "é"),
    *("a" * 100_000, "(" * 5000, "a." * 5000 + "a", "../x", "²", "{", "[]", "null", "0" * 32, "f" * 64),
    *([], {}, [[]], [None], [{}], {"": None}, {"a": {"a": []}}),
]
ODD_BYTES = [
    *(b"\0", b"\xff", b"\xef\xbb\xbf", b"\r", b"\n", b"\t", b'"', b"'", b"\\", b"\\ud800", b"\xff\xff\xff\x7f"),
    *(b"[" * 50_000, b'{"a":' * 50_000, b"9" * 5000, b"&a [*a]", b"*a", b"<<: ", b"!!binary ", b"? ", b"---\n"),
]


def mangled_bytes(data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        pieces = [b"", chance.randbytes(1), chance.choice(ODD_BYTES), data[other : other + 80]]
        data[at : at + chance.choice([0, 1, 1, 4, 40, len(data)])] = chance.choice(pieces)
    return bytes(data)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mangled_value(document):
    """Still JSON, so that it gets past the parser."""
    found = list(places(document))
    holder, key = chance.choice(found)
    other_holder, other_key = chance.choice(found)
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = chance.choice([*ODD_VALUES, *[json.loads(json.dumps(other_holder[other_key]))] * 10])
    return json.dumps(document).encode()


def mangled_json(data):
    if chance.random() < 0.3 or not data.startswith(b"{"):
        return mangled_bytes(data)
    lines = [data] if data.startswith(b"{\n") else data.splitlines()
    at = chance.randrange(len(lines))
    lines[at] = mangled_value(json.loads(lines[at]))
    return b"\n".join(lines)


def mangled_policy(data):
    return mangled_bytes(data) if chance.random() < 0.4 else mangled_value(yaml.safe_load(data))


def mangled_bundle(data):
    """Mostly attested again with the real key, or nothing past the attestation would be read."""
    if chance.random() < 0.3:
        return mangled_bytes(data)
    with zipfile.ZipFile(sample) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    about, name = json.loads(files[ATTESTATION]), chance.choice(sorted(files))
    files[name] = mangled_json(files[name])
    if name != ATTESTATION:
        del files[ATTESTATION]
        keys = Location.of().keys
        signer = Keyring(keys).signer(read_public_key(keys / "public-key.pem").key_id)
        files = attested(files, about["decision_id"], about["workspace_id"], signer)
    return zipped(files)


KINDS = {
    "policy": (mangled_policy, "policy explain mangled --tool refund --subject user:alice --args {}"),
    "conversations": (mangled_json, "replay mangled --policy policy.yaml"),
    "trace": (mangled_json, "verify mangled"),
    "bundle": (mangled_bundle, "verify mangled"),
}

kind, sample, rounds, seed = sys.argv[1:]
(mangle, command), chance, statuses = KINDS[kind], random.Random(int(seed)), Counter()
resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
for turn in range(int(rounds) + 1):
    clean = Path(sample).read_bytes()
    Path("mangled").write_bytes(mangle(clean) if turn else clean)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_INPUT)  # Unhandled, so it also stops compiled code.
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert turn or result.exit_code == 0, result.output
    assert "\x1b" not in result.output
    if result.exit_code == 2:
        assert result.stderr.startswith("Error: "), result.output
    statuses[result.exit_code] += 1
print(json.dumps(statuses))
