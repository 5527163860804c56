"""RFC 3161 time stamps of a checkpoint's three lines."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from asn1crypto import tsp  # type: ignore[import-untyped]
from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    PKIStatus,
    TimeStampRequest,
    TimestampRequestBuilder,
    TimeStampResponse,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

from spanseal.errors import BadInput
from spanseal.evidence.checkpoints import Head

_MALFORMED = (ValueError, x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType)


def stamp_request(head: Head) -> TimeStampRequest:
    return TimestampRequestBuilder(head.text.encode(), HashAlgorithm.SHA256).build()


def answers(reply: bytes, request: TimeStampRequest) -> bool:
    """Whether the reply grants this very request. Who signed it is for the auditor to check."""
    try:
        response = _decode(reply)
        if response.status != PKIStatus.GRANTED:
            return False
        stamped = response.tst_info
        return (stamped.nonce, stamped.message_imprint.message) == (request.nonce, request.message_imprint.message)
    except _MALFORMED:
        return False


def stamped_at(reply: bytes, head: Head, certificates: Sequence[x509.Certificate]) -> datetime | None:
    """None unless it is a stamp of this head by an authority whose chain ends in one of these certificates."""
    try:
        response = _decode(reply)
        VerifierBuilder(roots=list(certificates)).build().verify(response, hashlib.sha256(head.text.encode()).digest())
        return response.tst_info.gen_time
    except (VerificationError, *_MALFORMED):
        return None


def _decode(reply: bytes) -> TimeStampResponse:
    """The decoder wants a set's members in DER's order, and most authorities send their certificates signer first.

    No signature covers that set, so it is sorted. The reply is stored as it came.
    """
    with suppress(ValueError, TypeError, KeyError):  # The decoder will say what is wrong.
        certificates = tsp.TimeStampResp.load(reply)["time_stamp_token"]["content"]["certificates"]
        reply = reply.replace(certificates.contents, b"".join(sorted(each.dump() for each in certificates)), 1)
    return decode_timestamp_response(reply)


def parse_certificates(pem: str, source: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates("\n".join(filter(None, map(str.strip, pem.splitlines()))).encode())
    except _MALFORMED:
        raise BadInput(f"{source}: it holds no certificate in PEM form. Ask the authority for its chain.") from None
