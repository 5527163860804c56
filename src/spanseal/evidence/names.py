"""Names that users give, and that are recorded in the clear."""

import re

from spanseal.errors import BadInput
from spanseal.evidence.canonical import label

MAX_NAME_CHARACTERS = 1024
UNKNOWN_AGENT = "agent"  # What is recorded for an agent whose name is not known.


def is_confidential(url: str) -> bool:
    """Whether nobody on a network can read or change what is sent there."""
    return bool(re.match(r"https://[^/]|http://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?(/|$)", url))


def checked_name(what: str, name: object) -> str:
    """A subject, reviewer or id, which is recorded exactly as given."""
    if not isinstance(name, str) or not name.strip():
        raise BadInput(f"{what} is required, as a string.")
    if len(name) > MAX_NAME_CHARACTERS:
        raise BadInput(f"{what} is longer than the limit of {MAX_NAME_CHARACTERS} characters.")
    if label(name := str.__str__(name)) != name:
        raise BadInput(f"{what} holds a NUL or half a surrogate pair.")
    return name
