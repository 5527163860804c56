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
            (key_id, chain_hash, signature)
            for _, _, _, chain_hash, signature, key_id, _, _ in share
            if key_id in keys and type(chain_hash) is bytes and type(signature) is bytes
            if keys[key_id].signed(chain_hash, signature)
        ]

    with ThreadPoolExecutor(_THREADS) as threads:
        return set[Signed]().union(*threads.map(holding, (rows[n::_THREADS] for n in range(_THREADS))))
