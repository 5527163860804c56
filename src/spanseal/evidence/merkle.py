"""The RFC 6962 Merkle tree over the events' chain hashes."""

import hashlib
from collections.abc import Callable, Sequence

HASH_BYTES = 32

# Gives the hash of the complete subtree of 2**level leaves that ends with leaf number `end` (from 1).
Subtrees = Callable[[int, int], bytes]


def leaf_hash(entry: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + entry).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


class Frontier:
    """The roots of a tree's complete subtrees, largest first: all that is needed to extend it."""

    def __init__(self, size: int = 0, peaks: bytes = b"") -> None:
        self.size = size
        self._peaks = [peaks[at : at + HASH_BYTES] for at in range(0, len(peaks), HASH_BYTES)]

    @property
    def peaks(self) -> bytes:
        return b"".join(self._peaks)

    @property
    def root(self) -> bytes:
        return _fold(self._peaks)

    def append(self, entry: bytes) -> bytes:
        """Adds a leaf. Returns the hashes of the subtrees that it completes, from level 1 upwards."""
        self.size += 1
        node, completed, carry = leaf_hash(entry), b"", self.size
        while carry % 2 == 0:
            node = node_hash(self._peaks.pop(), node)
            completed += node
            carry //= 2
        self._peaks.append(node)
        return completed


def subtree_ends(size: int) -> list[tuple[int, int]]:
    """The level and the last leaf of each of a `Frontier`'s subtrees."""
    return [(level, size >> level << level) for level in reversed(range(size.bit_length())) if size >> level & 1]


def inclusion_proof(index: int, size: int, subtrees: Subtrees) -> list[bytes]:
    """The audit path of RFC 6962, section 2.1.1, for the leaf at `index` (from 0)."""
    return [_fold(_cover(start, end, subtrees)) for start, end in _siblings(index, size)]


def includes(root: bytes, size: int, index: int, entry: bytes, proof: Sequence[bytes]) -> bool:
    """Whether `proof` places `entry` at `index` in the tree of this size and root."""
    if not 0 <= index < size:
        return False
    siblings = _siblings(index, size)
    if len(proof) != len(siblings) or any(len(node) != HASH_BYTES for node in proof):
        return False
    node = leaf_hash(entry)
    for (start, _), sibling in zip(siblings, proof, strict=True):
        node = node_hash(sibling, node) if start < index else node_hash(node, sibling)
    return node == root


def earlier_root(earlier_size: int, size: int, root: bytes, subtrees: Subtrees) -> bytes | None:
    """The root that the tree had at `earlier_size`, or None unless `subtrees` proves that against `root`.

    The audit path of the earlier tree's last leaf is a consistency proof: its left-hand nodes make up the
    rest of that tree.
    """
    index = earlier_size - 1
    old = new = subtrees(0, earlier_size)
    for start, end in _siblings(index, size):
        sibling = _fold(_cover(start, end, subtrees))
        if start < index:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
        else:
            new = node_hash(new, sibling)
    return old if new == root else None


def consistency_proof(earlier_size: int, size: int, subtrees: Subtrees) -> list[bytes]:
    """The proof of RFC 6962, section 2.1.2: the earlier tree's last complete subtree, and the path up from it."""
    if earlier_size in (0, size):
        return []
    level = (earlier_size & -earlier_size).bit_length() - 1
    path = [_fold(_cover(start, end, subtrees)) for start, end in _siblings(earlier_size - 1, size)[level:]]
    return path if earlier_size == 1 << level else [subtrees(level, earlier_size), *path]


def extends(root: bytes, size: int, old_root: bytes, old_size: int, proof: Sequence[bytes]) -> bool:
    """Whether `proof` shows that the older tree is the beginning of this one."""
    if not 0 < old_size < size:
        return not proof and (old_size, old_root) in ((size, root), (0, _fold([])))
    level = (old_size & -old_size).bit_length() - 1
    siblings = _siblings(old_size - 1, size)[level:]
    nodes = [old_root, *proof] if old_size == 1 << level else proof
    if len(nodes) != len(siblings) + 1 or any(len(node) != HASH_BYTES for node in nodes):
        return False
    old = new = nodes[0]
    for (start, _), sibling in zip(siblings, nodes[1:], strict=True):
        if start < old_size:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
        else:
            new = node_hash(new, sibling)
    return (old, new) == (old_root, root)


def _siblings(index: int, size: int) -> list[tuple[int, int]]:
    """The leaf ranges beside the path from a leaf to the root, nearest first."""
    ranges, start, end = [], 0, size
    while end - start > 1:
        split = start + (1 << (end - start - 1).bit_length() - 1)
        if index < split:
            ranges.append((split, end))
            end = split
        else:
            ranges.append((start, split))
            start = split
    return ranges[::-1]


def _cover(start: int, end: int, subtrees: Subtrees) -> list[bytes]:
    """The fewest complete subtrees that make up a range of leaves, from the left."""
    hashes = []
    while start < end:
        level = (end - start).bit_length() - 1
        start += 1 << level
        hashes.append(subtrees(level, start))
    return hashes


def _fold(peaks: Sequence[bytes]) -> bytes:
    if not peaks:
        return hashlib.sha256().digest()
    root = peaks[-1]
    for peak in peaks[-2::-1]:
        root = node_hash(peak, root)
    return root
