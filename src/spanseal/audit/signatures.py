"""Checks a whole ledger's signatures ahead of their use, on several cores. They are most of the work."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from spanseal.evidence.events import Signed
from spanseal.evidence.signing import PublicKey
from spanseal.ledger.database import Row

_DECISIONS_AT_ONCE = 256
_THREADS = min(os.cpu_count() or 1, 4)


def with_good_signatures(
    decisions: Iterator[tuple[int, list[Row]]], keys: Mapping[str, PublicKey]
) -> Iterator[tuple[int, list[Row], set[Signed]]]:
    """Adds the signatures that hold to each of `Records.rows_by_decision`. The rest are left to fail later."""

    def holding(rows: list[Row]) -> list[Signed]:
        return [
            (key_id, chain_hash, signature)
            for _, _, _, chain_hash, signature, key_id, _ in rows
            if key_id in keys and type(chain_hash) is type(signature) is bytes
            if keys[key_id].signed(chain_hash, signature)
        ]

    with ThreadPoolExecutor(_THREADS) as threads:
        while batch := list(islice(decisions, _DECISIONS_AT_ONCE)):
            rows = [row for _, own in batch for row in own]
            good = set[Signed]().union(*threads.map(holding, (rows[n::_THREADS] for n in range(_THREADS))))
            yield from ((seq, own, good) for seq, own in batch)
