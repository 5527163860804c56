"""`guard` in the real LangChain, LangGraph, OpenAI Agents SDK, Pydantic AI and MCP server, beside the middleware."""

import fcntl
import json
import os

import pytest

from support.backends import program, run_with
from support.table import CASES
from support.world import ROOT, World

GUARDED = ["langchain", "langgraph", "openai_agents", "pydantic_ai", "mcp_server"]


@pytest.fixture(scope="module")
def found(tmp_path_factory, worker_id):
    """The program runs once, also where several workers share these tests."""
    python, script = program("other-frameworks/bin/python"), ROOT / "tests" / "programs" / "guard_in_frameworks.py"
    base = tmp_path_factory.getbasetemp()
    with ((base if worker_id == "master" else base.parent) / "frameworks.json").open("a+") as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)
        if not os.fstat(kept.fileno()).st_size:
            result = run_with(python, World(tmp_path_factory.mktemp("frameworks")), script)
            assert result.returncode == 0, result.stderr
            kept.write(result.stdout)
        kept.seek(0)
        return json.load(kept)


@pytest.mark.parametrize("case", CASES)
def test_verdicts_statuses_and_facts_are_those_of_the_middleware(found, case):
    control = found[case]["middleware"]
    assert [each[1:] for each in control["calls"]] == [list(each[2:]) for each in CASES[case].calls]
    assert (control["seen"][-1]["facts"], control["leaked"]) == (CASES[case].facts, False)
    assert {name: found[case][name] for name in GUARDED} == dict.fromkeys(GUARDED, control)


@pytest.mark.parametrize("framework", ["langgraph", "pydantic_ai", "mcp_server", "middleware"])
def test_a_pause_is_no_failure_and_the_resumed_call_fits_the_same_limit(found, framework):
    assert found[f"pause_in_{framework}"] == [[60], ["paused", "executed"]]


def test_work_that_is_handed_off_keeps_its_share_to_itself(found):
    assert found["work_that_is_handed_off"] == ["paused", "denied"]


@pytest.mark.parametrize("framework", ["langchain", "openai_agents", "pydantic_ai", "mcp_server"])
def test_a_late_approval_pays_nothing_once_the_caller_of_a_plain_function_has_left(found, framework):
    assert found[f"cancelled_in_{framework}"] == []


def test_a_call_that_timed_out_does_not_wait_beside_the_models_retry(found):
    assert found["timed_out_and_tried_again"] == [[True, True], [], ["denied", "denied"]]
    assert found["timed_out_in_mcp_client"] == [True, ["denied"]]


def test_on_deny_gives_a_tool_with_a_declared_output_its_shape(found):
    assert found["declared_output"] == [
        f"{t} was denied by default: No rule allows this call." for t in ("refund", "order")
    ]


def test_langchain_does_not_retry_a_rejected_call(found):
    assert found["rejected_under_retries"] == ["error", "refund was denied: A person rejected the call.", ["rejected"]]


def test_a_parameter_that_was_not_excluded_is_named(found):
    for told, name in zip(found["exclude_forgotten"], ["runtime", "run", "wrapper"], strict=True):
        assert f'exclude=["{name}"]' in told


def test_an_aliased_parameter_has_the_name_that_the_model_is_told(found):
    assert [told in seen for told, *seen in found["aliased_parameter"].values()] == [True] * 4
