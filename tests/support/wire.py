"""With `--gate json`, every bridge reaches its gate as a remote client would, and as awkwardly as one could."""

from msgspec.structs import replace

from spanseal.embedded import Embedded
from spanseal.errors import SpansealError
from spanseal.protocol import wire
from spanseal.protocol.messages import Authorize, Outline

_gate_for = Embedded.gate_for


def through_json(message, kind):
    return wire.convert(wire.parse(wire.dump(message)), kind)


class Restarting:
    """Each message goes through JSON to a gate that has just started. Each `Authorize` is sent twice."""

    def __init__(self, embedded, caller):
        self._new_gate = lambda: _gate_for(embedded, replace(caller, is_remote=True))
        self._gate = gate = self._new_gate()
        # Tests count the calls of their own policies, and the requests that Core gets.
        self._repeats = not (embedded.policies.current._has_code or gate.outline.mirror)
        self.room, self.room_blocking, self.flush = gate.room, gate.room_blocking, gate.flush

    closed = property(lambda self: self._gate.closed)
    outline = property(lambda self: through_json(self._gate.outline, Outline))

    def tell(self, record):
        self._new_gate().tell(through_json(record, wire.AnyRecord))

    async def ask(self, request):
        kind = type(request)
        try:
            answer = await self._new_gate().ask(through_json(request, kind))
            if kind is Authorize and self._repeats:
                again = await self._new_gate().ask(through_json(request, kind))
                assert (again.effect, again.decision_id) == (answer.effect, answer.decision_id)
        except SpansealError as error:
            raise through_json(wire.Failure.of(error), wire.Failure).raised() from None
        return through_json(answer, wire.answer_type(kind))


def gate_through_json(embedded, caller):
    """A named caller is a client of the service, whose messages are JSON already."""
    return _gate_for(embedded, caller) if caller.name else Restarting(embedded, caller)
