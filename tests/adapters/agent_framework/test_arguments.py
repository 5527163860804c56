"""A rule sees the values that the tool gets, under the names that the model was told."""

from decimal import Decimal

import pytest
from agent_framework import FunctionTool, function_middleware
from pydantic import BaseModel, Field, field_validator

from spanseal import Ruling
from spanseal.testing import call

from support.world import POLICY, tool_results


class Line(BaseModel):
    unit_price: int = Field(0, alias="unitPrice")
    fee: Decimal = Decimal("0.5")


class Gift(BaseModel):
    gift_code: str = Field(validation_alias="giftCode")


class Order(BaseModel):
    refund_amount: float = Field(0, alias="refundAmount")
    lines: list[Line] = []
    by_name: dict[str, Line] = {}
    extra: Line | Gift | None = None
    notes: dict[str, int] = {}


async def judged(world, model, arguments, **options):
    """What the policy was shown, and what the tool got."""
    seen, got = [], []

    class Recording:
        def decide(self, call):
            seen.append(call.args)
            return Ruling("allow", "all")

    function = FunctionTool(name="t", func=lambda **values: got.append(values), input_model=model)
    await world.agent(world.bridge(Recording()), call("t", **arguments), "Done.", tools=[function], **options).run("Go")
    return seen[0], got[0]


async def test_aliased_fields_keep_their_aliases_and_get_no_second_value(world):
    given = {
        "refundAmount": 5000,
        "lines": [{"unitPrice": 7}],
        "by_name": {"unit_price": {}},
        "extra": {"giftCode": "G"},
        "notes": {"refund_amount": 1},
    }

    seen, got = await judged(world, Order, given)

    assert got["refund_amount"] == 5000
    assert seen == given | {
        "lines": [{"unitPrice": 7, "fee": 0.5}],
        "by_name": {"unit_price": {"unitPrice": 0, "fee": 0.5}},
    }
    assert world.statuses() == ["executed"]


async def test_what_earlier_middleware_changed_is_judged_after_its_validation(world):
    class InCents(BaseModel):
        amount: int

        @field_validator("amount")
        @classmethod
        def to_cents(cls, amount):
            return amount * 100

    @function_middleware
    async def changes(context, call_next):
        context.arguments = {"amount": "7"}
        await call_next()

    assert await judged(world, InCents, {"amount": 1}, before=[changes]) == ({"amount": 700}, {"amount": 700})


@pytest.mark.parametrize("wrong", [{"order": "a secret"}, {}])
async def test_arguments_that_the_tool_would_refuse_are_denied_and_spend_no_limit(world, wrong):
    bridge = world.bridge(POLICY + "limits: [{id: once, per: workspace, max: 1}]")
    agent = world.agent(bridge, call("refund", amount=5, **wrong), call("refund", order=1, amount=5), "Done.")

    await agent.run("Go")

    assert world.statuses() == ["denied", "executed"]
    assert "do not fit the tool's parameters: order (" in tool_results(agent.client)[0]
    assert b"a secret" not in world.stored_bytes()
