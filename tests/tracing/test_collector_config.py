"""collector-config/ names what the code writes. No Collector runs here, so its rules are read, not executed."""

import json
import re

import pytest
import yaml

from spanseal.cli.serve import DEFAULT_PORT, TOKEN_VARIABLE, serve
from spanseal.evidence import attributes
from spanseal.tracing import content

from support.traces import approved_refund, support_chat
from support.world import ROOT

FOLDER = ROOT / "collector-config"
COLLECTOR = yaml.safe_load((FOLDER / "collector.yaml").read_text())


def statements(signal, context):
    groups = COLLECTOR["processors"]["transform/drop_content"][f"{signal}_statements"]
    lines = [line for g in groups if g["context"] == context for line in (*g.get("conditions", ()), *g["statements"])]
    return "\n".join(lines).replace("$$", "$")


def keeping(spans):
    """The policies on attributes that match one of these spans."""
    names = set()
    for policy in COLLECTOR["processors"]["tail_sampling"]["policies"]:
        rule = policy[policy["type"]]
        for value in (span.attributes[rule["key"]] for span in spans if rule.get("key") in span.attributes):
            if rule.get("enabled_regex_matching"):
                matches = any(re.search(pattern, value) for pattern in rule["values"])
            else:
                matches = value is rule["value"] if "value" in rule else value in rule["values"]
            names |= {policy["name"]} if matches else set()
    return names


@pytest.mark.parametrize(("signal", "context"), [("trace", "span"), ("trace", "spanevent"), ("log", "log")])
def test_the_collector_drops_what_the_scrubber_digests(signal, context):
    rules = statements(signal, context)
    assert f'delete_matching_keys({context}.attributes, "{content.ATTRIBUTE.pattern}")' in rules
    autogen = f'"{content.AUTOGEN_MESSAGE}") where IsMatch(scope.name, "{content.AUTOGEN_SCOPE.pattern}")'
    assert (autogen if context == "span" else content.EVENT.pattern) in rules


def test_every_pipeline_drops_content_first():
    pipelines = COLLECTOR["service"]["pipelines"]
    assert {name: pipeline["processors"][0] for name, pipeline in pipelines.items()} == dict.fromkeys(
        ("traces", "logs"), "transform/drop_content"
    )


@pytest.mark.parametrize(
    ("scenario", "policies"),
    [
        (lambda world: world.agent(world.bridge(), "Hello.").run("Go"), set()),
        (support_chat, {"denied-or-asked"}),
        (approved_refund, {"denied-or-asked"}),
        (lambda world: approved_refund(world, "user:mallory"), {"denied-or-asked", "refused-after-the-verdict"}),
        (lambda world: support_chat(world, world.bridge(mode="observe")), {"observed-only"}),
        (lambda world: support_chat(world, world.bridge(None, require_scope=False)), {"ungoverned"}),
    ],
    ids=["plain", "denied", "approved", "refused", "observed", "ungoverned"],
)
async def test_the_sampling_policies_match_real_spans(world, scenario, policies):
    await scenario(world)
    last = world.spans()[-1].context.trace_id
    assert keeping([span for span in world.spans() if span.context.trace_id == last]) >= policies
    assert bool(keeping(world.spans())) == bool(policies)


def test_jaegers_links_and_the_compose_file_fit_the_viewer():
    by_tag, _ = json.loads((FOLDER / "jaeger-ui.json").read_text())["linkPatterns"]
    key = attributes.DECISION_ID
    assert (by_tag["key"], by_tag["url"]) == (key, f"http://localhost:{DEFAULT_PORT}/decisions/#{{{key}}}")
    services = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
    assert serve.make_context("serve", services["viewer"]["command"][1:]).params["port"] == DEFAULT_PORT
    assert TOKEN_VARIABLE in services["viewer"]["environment"]
    assert services["viewer"]["ports"] == [f"127.0.0.1:{DEFAULT_PORT}:{DEFAULT_PORT}"]
    assert {port.split(":")[0] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
