"""The names that `spanseal.audit.backend` had in the first release."""

from spanseal.audit.backend import Backend as Jaeger
from spanseal.audit.backend import web_address

__all__ = ["Jaeger", "web_address"]
