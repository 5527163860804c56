"""The example with OpenAI's real client, against a scripted model and a real one, both on loopback."""

import pytest

from support.backends import fetch_when, program, running
from support.postgres import free_port
from support.provider import Provider
from support.world import ROOT, run_program


def run_example(world, url, request):
    env = world.environment() | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "test", "OPENAI_MODEL": "m"}
    result = run_program(ROOT / "examples" / "openai_agent.py", request, cwd=world.folder, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def local_model(tmp_path):
    server, weights, port = program("model/server/bin/llama-server"), program("model/model.gguf"), free_port()
    command = [server, "--model", weights, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--jinja", "--chat-template-file", ROOT / "tests" / "peers" / "model" / "template.jinja"]
    command += ["--threads", 1, "--parallel", 1, "--ctx-size", 2048, "--temp", 0, "--predict", 64]
    with (tmp_path / "model.log").open("w") as log, running(command, stdout=log, stderr=log):
        fetch_when(f"http://127.0.0.1:{port}/health", seconds=60)
        yield f"http://127.0.0.1:{port}/v1"


def test_the_openai_example(world):
    with Provider() as provider:
        provider.play([("refund", {"order": 42, "amount": 25})], "Done.")
        assert run_example(world, provider.url, "Refund order 42") == "Done.\n"

    assert provider.requests[-1]["messages"][-1]["content"] == "Refunded 25.0 on order 42."
    assert world.statuses() == ["executed"]
    assert world.payloads(world.decisions("run")[0], "telemetry_ingested")[0]["usage"] == {"input": 22, "output": 4}
    world.assert_verifies()


def test_a_real_model_has_a_small_refund_paid_and_a_large_one_held(world, local_model):
    assert run_example(world, local_model, "Refund 25 dollars on order 42").strip()
    assert "waits for a person" in run_example(world, local_model, "Refund 250 dollars on order 43")

    paid, held = world.decisions()
    assert [(each.tool, each.status) for each in (paid, held)] == [("refund", "executed"), ("refund", "pending")]
    assert world.cli_json("approvals", "show", held.decision_id)["arguments"] == {"order": 43, "amount": 250}
    assert world.payloads(world.decisions("run")[0], "telemetry_ingested")[0]["usage"]["output"] > 0
    world.assert_verifies()
    world.assert_bundles_verify()
