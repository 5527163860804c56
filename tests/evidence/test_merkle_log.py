"""The RFC 6962 tree and its checkpoints."""

import base64
import hashlib

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from hypothesis import given
from hypothesis import strategies as st

from spanseal.errors import Invalid
from spanseal.evidence.checkpoints import Head, open_checkpoint, sign_checkpoint
from spanseal.evidence.merkle import (
    Frontier,
    consistency_proof,
    earlier_root,
    extends,
    includes,
    inclusion_proof,
    leaf_hash,
)
from spanseal.evidence.signing import Ed25519Signer

# The test vectors that Certificate Transparency's implementations share.
ENTRIES = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"]
ROOTS = {
    1: "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
    3: "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
    7: "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
    8: "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
}

logs = st.integers(1, 140).map(lambda size: [n.to_bytes(2) for n in range(size)])


def reference_root(entries):
    if len(entries) == 1:
        return hashlib.sha256(b"\0" + entries[0]).digest()
    split = max(2**n for n in range(16) if 2**n < len(entries))
    return hashlib.sha256(b"\1" + reference_root(entries[:split]) + reference_root(entries[split:])).digest()


def build(entries):
    """The root, and the subtrees as a ledger stores them. The frontier is reloaded at every step."""
    frontier, stored = Frontier(), []
    for entry in entries:
        frontier = Frontier(frontier.size, frontier.peaks)
        stored.append(leaf_hash(entry) + frontier.append(entry))
    return frontier.root, lambda level, end: stored[end - 1][32 * level : 32 * level + 32]


@pytest.mark.parametrize("size", ROOTS)
def test_the_published_roots(size):
    assert build(map(bytes.fromhex, ENTRIES[:size]))[0].hex() == ROOTS[size]


@given(logs, st.data())
def test_a_proof_places_one_entry_at_one_index_only(entries, data):
    (root, subtrees), size = build(entries), len(entries)
    index = data.draw(st.integers(0, size - 1))
    proof = inclusion_proof(index, size, subtrees)

    assert root == reference_root(entries)
    assert len(proof) <= size.bit_length()
    assert [at for at in range(-1, size + 1) if includes(root, size, at, entries[index], proof)] == [index]
    assert not includes(root, size, index, b"other", proof)
    assert not includes(root, size, index, entries[index], [*proof, root])


def reference_consistency(earlier, entries, whole=True):
    """SUBPROOF of RFC 6962."""
    if earlier == len(entries):
        return [] if whole else [reference_root(entries)]
    split = max(2**n for n in range(16) if 2**n < len(entries))
    if earlier <= split:
        return [*reference_consistency(earlier, entries[:split], whole), reference_root(entries[split:])]
    return [*reference_consistency(earlier - split, entries[split:], False), reference_root(entries[:split])]


@given(logs, st.data())
def test_a_consistency_proof_joins_two_heads_of_one_history_only(entries, data):
    (root, subtrees), size = build(entries), len(entries)
    earlier = data.draw(st.integers(1, size))
    old, proof, other = reference_root(entries[:earlier]), consistency_proof(earlier, size, subtrees), bytes(32)

    assert proof == reference_consistency(earlier, entries)
    assert extends(root, size, old, earlier, proof)
    assert not extends(root, size, other, earlier, proof)
    assert not extends(other, size, old, earlier, proof)
    assert not extends(root, size, old, earlier, [*proof, root])
    assert not extends(root, size, old, size + 1, proof)
    assert not extends(root, size, old, 0, [])
    assert not any(extends(root, size, old, earlier, [*proof[:n], other, *proof[n + 1 :]]) for n in range(len(proof)))


@given(logs, st.data())
def test_an_earlier_root_is_proved_only_by_the_same_history(entries, data):
    (root, subtrees), size = build(entries), len(entries)
    earlier = data.draw(st.integers(1, size))
    rewritten = list(entries)
    rewritten[data.draw(st.integers(0, earlier - 1))] = b"other"

    assert earlier_root(earlier, size, root, subtrees) == reference_root(entries[:earlier])
    assert earlier_root(earlier, size, root, build(rewritten)[1]) is None


def test_a_checkpoint_is_a_c2sp_signed_note():
    signer, head = Ed25519Signer(), Head("spanseal/abc", 8, bytes.fromhex(ROOTS[8]))
    text, signature_line = sign_checkpoint(head, signer).split("\n\n")
    dash, name, stamp = signature_line.removesuffix("\n").split(" ")
    key, stamp = load_pem_public_key(signer.public_key.pem), base64.b64decode(stamp)

    assert (text, dash, name) == (f"spanseal/abc\n8\n{base64.b64encode(head.root).decode()}", "\u2014", "spanseal/abc")
    assert stamp[:4] == hashlib.sha256(b"spanseal/abc\n\x01" + key.public_bytes_raw()).digest()[:4]
    key.verify(stamp[4:], text.encode() + b"\n")


def test_a_checkpoint_opens_only_unaltered_and_skips_unknown_signers():
    signer, other, head = Ed25519Signer(), Ed25519Signer(), Head("spanseal/abc", 8, bytes(32))
    note = sign_checkpoint(head, other) + sign_checkpoint(head, signer).split("\n\n")[1]

    assert open_checkpoint(note, [signer.public_key]) == head
    with pytest.raises(Invalid):
        open_checkpoint(note.replace("\n8\n", "\n7\n"), [signer.public_key])
    with pytest.raises(Invalid):
        open_checkpoint(note, [Ed25519Signer().public_key])
