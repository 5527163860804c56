"""What is committed to does not depend on whether a message takes the encoder's short cut."""

from decimal import Decimal

import pytest
from agent_framework import Content, Message

from spanseal.adapters.agent_framework.values import messages_value
from spanseal.evidence.canonical import encode


@pytest.mark.parametrize("arguments", ['{"$a": 1.0}', "\ud800", None, {"$a": 1.0, "b": Decimal("0.10")}])
def test_a_call_and_its_result_are_encoded_like_the_same_plain_values(arguments):
    call = Content.from_function_call("c1", "refund", arguments=arguments)
    result = Content.from_function_result("c1", result="$5")
    plain_call = {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": arguments}

    assert encode(messages_value([Message("assistant", ["Wait.", call]), Message("tool", [result])])) == encode(
        [
            {"role": "assistant", "contents": [{"type": "text", "text": "Wait."}, plain_call]},
            {"role": "tool", "contents": [{"type": "function_result", "call_id": "c1", "result": "$5"}]},
        ]
    )
