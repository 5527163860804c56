"""Checks a batch of signatures ahead of their use, on several cores. They are most of the work."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from spanseal.evidence.events import Signed
from spanseal.evidence.signing import PublicKey
from spanseal.ledger.log import Stored

_THREADS = min(os.cpu_count() or 1, 4)


def good_signatures(rows: Sequence[Stored], keys: Mapping[str, PublicKey]) -> set[Signed]:
    """The signatures that hold. The rest are left to fail later."""

    def holding(share: Sequence[Stored]) -> list[Signed]:
        return [
            (row.key_id, row.chain_hash, row.signature)
            for row in share
            if row.key_id in keys and type(row.chain_hash) is bytes and type(row.signature) is bytes
            if keys[row.key_id].signed(row.chain_hash, row.signature)
        ]

    with ThreadPoolExecutor(_THREADS) as threads:
        return set[Signed]().union(*threads.map(holding, (rows[n::_THREADS] for n in range(_THREADS))))
