"""`guard` in the real LangChain, OpenAI Agents SDK and Pydantic AI."""

import pytest

from support.backends import program, run_with
from support.world import ROOT

TOLD = [
    "The model was told: Refunded 25.0 for order 1.",
    "The model was told: refund was denied by too-large: Refunds stop at 100.",
]


def run(world, *arguments):
    result = run_with(program("other-frameworks/bin/python"), world, *arguments)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == TOLD
    assert sorted(world.statuses()) == ["denied", "executed"]


@pytest.mark.parametrize("library", ["langchain", "openai_agents", "pydantic_ai"])
def test_the_model_is_told_of_a_denial(world, library):
    run(world, ROOT / "examples" / f"guard_{library}.py")

    (whole,) = world.decisions("run")
    assert {(call.subject, call.parent_decision_id) for call in world.decisions()} == {
        ("user:alice", whole.decision_id)
    }
    world.assert_verifies()


@pytest.mark.parametrize("with_processor", [True, False])
def test_pydantic_ais_own_trace_verifies_with_one_decision_for_each_call(world, with_processor):
    spans, example = world.folder / "spans.json", ROOT / "examples" / "guard_pydantic_ai.py"
    run(world, ROOT / "tests" / "programs" / "traced_pydantic_ai.py", example, str(with_processor), spans)

    assert "execute_tool refund" in spans.read_text()
    result = world.cli("verify", spans, *["--strict"] * with_processor)
    assert result.exit_code == 0, result.output
