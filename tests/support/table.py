"""Tools, policies and calls on which the middleware and `guard` must agree, in every framework."""

import dataclasses
import datetime
import json
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict


class Case(NamedTuple):
    policy: str
    calls: list  # Each is the tool, the model's arguments, and the rule and status that it must get.
    facts: dict = {}  # noqa: RUF012 - what the last call is judged with


class Broken(Exception):
    pass


class Mail(BaseModel):
    to: str
    bcc: str | None = Field(None, alias="bccAddress")


@dataclasses.dataclass
class Line:
    unit_price: float


class Basket(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    order_lines: list[Line]


class Route(TypedDict):
    target: Annotated[str, Field(alias="targetHost")]


class Order(BaseModel):
    id: int
    total: float


def tools(own_error, secret):
    """`own_error` gives the framework's way to return a failure, and `secret` the text of a key file."""

    def refund(order: int, amount: float, currency: str = "USD") -> str:
        """Refund an order."""
        return "paid"

    async def book(day: datetime.date) -> str:
        """Book a day."""
        return "booked"

    def send(mail: Mail) -> str:
        """Send a mail."""
        return "sent"

    def buy(basket: Basket) -> str:
        """Buy."""
        return "bought"

    def connect(route: Route) -> str:
        """Connect."""
        return "connected"

    def look_up(order: int, form: str):
        """Look up an order."""
        found = {"id": order, "total": 30.0}
        if form == "raise":
            raise Broken
        if form == "error":
            return own_error(json.dumps(found))
        if form == "stream":
            return (each for each in [found])
        if form == "secret":
            return found | {"notes": secret()}
        return {"dict": found, "text": json.dumps(found), "model": Order(**found)}[form]

    async def fetch_page() -> str:
        """Fetch a page."""
        return "page"

    return {tool.__name__: tool for tool in (refund, book, send, buy, connect, look_up, fetch_page)}


def denying(tool, condition):
    return f'default: allow\nrules: [{{id: no-way, tools: [{tool}], when: "{condition}", effect: deny}}]'


RAN, STOPPED = ("default", "executed"), ("no-way", "denied")
LOOK_FIRST = denying("refund", "!(args.order in facts.orders) || args.amount > facts.orders[args.order]") + (
    "\nfacts: [{id: orders, tools: [look_up], key: args.order, value: result.total}]"
)


def refund(amount, *end, **more):
    return "refund", {"order": 7, "amount": amount, **more}, *end


def taught(form):
    calls = [("look_up", {"order": 7, "form": form}, *RAN), refund(31, *STOPPED), refund(30, *RAN)]
    return Case(LOOK_FIRST, calls, {"orders": {"7": 30}})


def untaught(form, status):
    calls = [("look_up", {"order": 7, "form": form}, "default", status), refund(30, *STOPPED)]
    return Case(LOOK_FIRST, calls, {"orders": {}})


CASES = {
    "a number as text": Case(denying("refund", "args.amount > 100"), [refund("900", *STOPPED), refund("9", *RAN)]),
    "a default": Case(
        denying("refund", "args.currency == 'USD'"), [refund(5, *STOPPED), refund(5, *RAN, currency="EUR")]
    ),
    "a date": Case(
        denying("book", "args.day < '2030'"),
        [("book", {"day": "2029-12-31"}, *STOPPED), ("book", {"day": "2030-01-01"}, *RAN)],
    ),
    "an aliased field": Case(
        denying("send", "has(args.mail.bccAddress) && args.mail.bccAddress != null"),
        [("send", {"mail": {"to": "a", "bccAddress": "b"}}, *STOPPED), ("send", {"mail": {"to": "a"}}, *RAN)],
    ),
    "generated aliases": Case(
        denying("buy", "has(args.basket.orderLines) && args.basket.orderLines.exists(l, l.unitPrice > 9)"),
        [
            ("buy", {"basket": {"orderLines": [{"unitPrice": 10}]}}, *STOPPED),
            ("buy", {"basket": {"orderLines": [{"unitPrice": 9}]}}, *RAN),
        ],
    ),
    "an alias in a TypedDict": Case(
        denying("connect", "has(args.route.targetHost) && args.route.targetHost == 'vault'"),
        [("connect", {"route": {"targetHost": "vault"}}, *STOPPED), ("connect", {"route": {"targetHost": "x"}}, *RAN)],
    ),
    "history": Case(
        denying("refund", "'fetch_page' in history"), [refund(5, *RAN), ("fetch_page", {}, *RAN), refund(5, *STOPPED)]
    ),
    "a limit": Case(
        "default: allow\nlimits: [{id: day, tools: [refund], per: subject, window: 24h, sum: args.amount, max: 100}]",
        [refund(60, *RAN), refund(60, "day", "denied"), refund(40, *RAN)],
    ),
    "a fact from a dict": taught("dict"),
    "a fact from JSON text": taught("text"),
    "a fact from a model": taught("model"),
    "an exception": untaught("raise", "failed"),
    "an error value": untaught("error", "failed"),
    "a generator": untaught("stream", "unknown"),
    "the gate's secret": untaught("secret", "executed"),
}
