"""The manual holds together, and its examples run as they are printed.

The examples of the other pages are run beside the tests of their subjects, also through `support.manual`.
"""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from types import SimpleNamespace

import click
import httpx
import pytest
from agent_framework import Agent, InlineSkill, SkillFrontmatter, SkillsProvider, create_harness_agent
from agent_framework_orchestrations import HandoffBuilder, SequentialBuilder
from autogen_agentchat.agents import AssistantAgent
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import spanseal
from spanseal import Bridge
from spanseal.cli.main import main
from spanseal.testing import ScriptedClient, call

from support import adapters
from support.backends import Scripted, running
from support.core import assert_core_agrees, stand_in
from support.manual import blocks, commands, execute, run_lines, text_of
from support.mcp import SERVER
from support.pages import words
from support.plain import denial
from support.traces import as_jaeger, jaeger_json, support_chat
from support.world import ALLOW_ALL, POLICY, ROOT, World, run_program, tool_results

__all__ = ["stand_in"]  # A fixture.

README = "../README"
TOPICS = sorted(path.stem for path in (ROOT / "docs").glob("*.md") if path.stem != "README")
PAGES = [README, "README", *TOPICS]
SMALL, LARGE, DELETE = (
    call("refund", order=42, amount=25),
    call("refund", order=43, amount=900),
    call("delete_order", order=42),
)


def prose(text):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", text)


def anchors(text):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(text))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def subcommands(command):
    context = click.Context(command)
    names = command.list_commands(context) if isinstance(command, click.Group) else []
    return {name: command.get_command(context, name) for name in names}


def first_column(heading):
    """The code spans in the first cell of each row of the reference's table with that heading, a list to a row."""
    table = re.search(rf"(?ms)^\| {heading} \|.*?\n\n", text_of("reference"))[0]
    return [spans for row in table.splitlines() if (spans := re.findall("`(.*?)`", row.split(" | ")[0]))]


def shell(line):
    if not shutil.which(program := line.split()[0]):
        pytest.skip(f"{program} is not installed")
    subprocess.run(shlex.split(line), check=True)


@pytest.fixture
def here(world):
    """A world whose ledger is the one that the pages use, in a folder with a policy."""
    world = World(Path.cwd(), "spanseal.db", world.provider, world.exporter, keys="spanseal.db.keys")
    world.policy(POLICY)
    yield world
    world.close()


async def started(world, source, **names):
    """Runs an example that makes a `bridge`, which the world then closes."""
    names = await execute(source, **names)
    world.bridges.append(names["bridge"])
    return SimpleNamespace(**names)


# The pages as a whole.


def test_no_link_or_anchor_is_broken():
    broken = []
    for page in [*PAGES, "../CHANGELOG"]:
        source = (ROOT / "docs" / f"{page}.md").resolve()
        for link in re.findall(r"\]\((?!https?://)(.*?)\)", prose(text_of(page))):
            path, _, anchor = link.partition("#")
            target = source.parent / path if path else source
            if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
                broken.append((page, link))
    assert broken == []


def test_each_page_that_the_code_names_exists():
    folders = ("src", "examples", "collector-config", "benchmarks")
    files = [path for name in folders for ending in ("py", "ts", "yaml") for path in (ROOT / name).rglob(f"*.{ending}")]
    named = {
        page
        for path in files
        if "node_modules" not in path.parts
        for page in re.findall(r"\bdocs/([\w-]+)\.md", path.read_text(encoding="utf-8"))
    }
    assert named
    assert named - set(PAGES) == set()


def test_the_index_lists_each_page_once():
    assert sorted(re.findall(r"(?m)^\| \[.*?\]\((.*?)\.md\)", text_of("README"))) == TOPICS


def test_each_printed_command_and_option_exists():
    unknown = []
    for page in PAGES:
        for arguments in commands("".join(blocks(page, "sh|console"))):
            command, rest = main, arguments[: arguments.index("--")] if "--" in arguments else arguments
            while rest and rest[0] in subcommands(command):
                command, rest = subcommands(command)[rest[0]], rest[1:]
            known = {name for option in command.params for name in option.opts + option.secondary_opts}
            if subcommands(command) or {word.partition("=")[0] for word in rest if word.startswith("-")} - known:
                unknown.append((page, arguments))
    assert unknown == []


def test_each_printed_make_target_test_file_and_extra_exists():
    script = "".join(block for page in PAGES for block in blocks(page, "sh"))
    targets = re.findall(r"(?m)^(\S+):", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"(?m)^make (\S+)", script)) - set(targets) == set()
    assert [path for path in re.findall(r"TESTS=(\S+)", script) if not (ROOT / path).exists()] == []
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    assert {name for names in re.findall(r'"\.\[(.*?)\]"', script) for name in names.split(",")} <= extras
    assert {name for (name,) in first_column("Extra")} == extras


def test_the_reference_names_every_command():
    listed = set()
    for first, *others in first_column("Command"):
        name, *rest = first.split()
        listed |= {(name, each) for each in (*rest[:1], *others) if re.fullmatch("[a-z]+", each)} or {(name, None)}
    real = {(name, inner) for name, command in subcommands(main).items() for inner in subcommands(command) or [None]}
    assert listed == real


def test_the_reference_names_every_argument_and_member_of_bridge_and_every_export(world):
    assert {name for row in first_column("Argument") for name in row} == set(inspect.signature(Bridge).parameters)
    members = {re.match(r"(?:await )?(\w*)", name)[1] for row in first_column("Member") for name in row}
    assert members - {""} == {name for name in dir(world.bridge()) if not name.startswith("_")}
    assert [name for name in spanseal.__all__ if f"`{name}`" not in text_of("reference")] == []


# For developers.


def test_the_readme_leads_from_two_files_to_a_verified_bundle(here):
    here.policy(blocks(README, "yaml")[0])
    Path("agent.py").write_text(blocks(README, "python")[0])
    result = run_program("agent.py", cwd=None)
    assert (result.returncode, result.stdout, result.stderr) == (0, "Paid 25.0 on order 42.\n", "")
    assert f"`{result.stdout.strip()}`" in text_of(README)

    paid = here.decisions(status="executed")[0].decision_id
    listed, shown, _, checked = run_lines(here, blocks(README, "sh")[1], swap={"dec_...": paid}, locate=False)
    assert sorted(re.findall("executed|pending", listed)) == ["executed", "pending"]
    assert ("support proposed refund" in shown and "small-refund" in shown, checked.startswith("Verified")) == (
        True,
        True,
    )


@pytest.mark.parametrize("page", ["reference", "architecture"])
def test_a_program_prints_what_its_page_says(here, capsys, page):
    here.policy(blocks(README, "yaml")[0])
    exec(blocks(page, "python")[0], {})
    printed = capsys.readouterr().out.strip()
    assert f"# {printed}\n" in text_of(page) or f"prints `{printed}`" in text_of(page)


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", text_of("architecture"))
    assert named
    assert [name for name in named if not (ROOT / "src" / "spanseal" / name).exists()] == []


def test_allowlists(world):
    bridge = world.bridge(blocks("coding-agents", "yaml")[0])
    for tool, name, allowed, denied in [
        ("write_file", "path", "/srv/work/notes.txt", "/srv/work/../notes.txt"),
        ("fetch_page", "url", "https://example.com/a", "https://example.com.example.net/a"),
        ("run_shell", "command", "ls | wc -l", "ls; rm a"),
    ]:
        assert denial(bridge, tool, **{name: allowed}) is None
        assert "denied by default" in denial(bridge, tool, **{name: denied})
    bridge = world.bridge(ALLOW_ALL + blocks("coding-agents", "yaml")[1])
    assert [denial(bridge, "run_shell", command=line) is None for line in ("ls", "rm -rf a")] == [True, False]


def test_pins(here):
    here.bridge(blocks("injection#Pins", "yaml")[0])
    script = blocks("injection#Pins", "sh")[0]
    record, *_ = commands(script, {"python docs_server.py": shlex.join([sys.executable, SERVER, "Searches."])})
    assert run_program("-m", "spanseal", *record, cwd=None).returncode == 0
    *_, diff, _ = run_lines(here, script.partition("\n")[2], [0, 1, 0], input="y\n" * 3)
    assert ("Searches." in diff, here.cli("pins", "diff").exit_code) == (True, 0)


async def test_a_harness_agent_loads_its_skill_and_stops_at_a_large_refund(world):
    bridge = world.bridge(POLICY + "  - {id: skills, tools: [load_skill], effect: allow}\n")
    skill = InlineSkill(frontmatter=SkillFrontmatter(name="refunds", description="Refunds."), instructions="Look.")
    names = await execute(
        blocks("agent-framework", "python")[0],
        create_harness_agent=create_harness_agent,
        SkillsProvider=SkillsProvider,
        client=ScriptedClient([call("load_skill", skill_name="refunds"), LARGE]),
        skills=SkillsProvider([skill]),
        get_order=world.get_order,
        refund=world.refund,
        bridge=bridge,
    )
    assert [request.function_call.name for request in names["reply"].user_input_requests] == ["refund"]
    assert world.statuses() == ["executed", "pending"]


async def test_a_workflows_request_is_answered(world):
    bridge = world.bridge()
    workflow = bridge.protect(SequentialBuilder(participants=[world.agent(None, LARGE, "Done.")]).build())
    await execute(blocks("agent-framework#Workflows", "python")[0], bridge=bridge, workflow=workflow)
    assert world.ran == [("refund", 43, 900, "USD")]


async def test_protect_reaches_sub_agents_and_handoffs(world):
    bridge = world.bridge("default: allow\nrules: [{id: never, tools: [delete_order], effect: deny}]")
    handing = {"require_per_service_call_history_persistence": True}
    names = await execute(
        blocks("agent-framework#Sub-agents", "python")[0],
        Agent=Agent,
        HandoffBuilder=HandoffBuilder,
        bridge=bridge,
        client=ScriptedClient([call("researcher", task="Go"), "Done."]),
        researcher=world.agent(None, DELETE, "No.", name="researcher"),
        triage=world.agent(None, call("handoff_to_billing"), name="triage", **handing),
        billing=world.agent(None, DELETE, "No.", name="billing", **handing),
    )
    await names["manager"].run("Go")
    await names["workflow"].run("Go")
    assert (world.ran, [entry.status for entry in world.decisions(tool="delete_order")]) == ([], ["denied"] * 2)


async def test_autogen(here):
    client = adapters.model(adapters.call("refund", order=42, amount=25), "Done.")
    names = {"AssistantAgent": AssistantAgent, "model_client": client, "refund": here.refund}
    example = await started(here, blocks("autogen", "python")[0], **names)
    await example.agent.run(task="Go")
    assert [(entry.status, entry.subject) for entry in here.decisions()] == [("executed", "user:alice")]


async def test_tracing(here):
    exporter = InMemorySpanExporter()
    names = {"provider": here.provider, "exporter": exporter, "BatchSpanProcessor": BatchSpanProcessor}
    example = await started(here, blocks("tracing", "python")[0], **names)
    with here.provider.get_tracer("shop").start_as_current_span("chat", attributes={"gen_ai.input.messages": "Hi"}):
        await here.agent(example.bridge, SMALL, "Done.").run("Go")
    here.provider.shutdown()
    spans = {span.name: span.attributes for span in exporter.get_finished_spans()}
    assert spans["execute_tool refund"]["loopgrid.decision_id"] == here.decisions()[0].decision_id
    assert spans["chat"]["gen_ai.input.messages"].startswith("hmac-sha256:")


async def test_writing_through_to_core(here, stand_in):
    source = blocks("loopgrid", "python")[0].replace("https://loopgrid.example.com", stand_in.url)
    assert stand_in.url in source
    example = await started(here, source, Bridge=Bridge, key=stand_in.key)
    await here.agent(example.bridge, SMALL, "Done.").run("Go")
    assert "tool_requested" in stand_in.types(here.decisions()[0].decision_id)
    assert_core_agrees(here, stand_in)


async def test_a_decision_that_the_host_creates(world):
    bridge = world.bridge(None)
    agent = world.agent(bridge, SMALL, "Done.")
    names = await execute(blocks("loopgrid", "python")[1], bridge=bridge, agent=agent)
    assert (tool_results(agent.client), world.types(names["decision_id"])[-1]) == (
        ["refunded 25.0"],
        "outcome_observed",
    )


def test_replaying_a_conversation(here):
    Path("past.jsonl").write_text(blocks("replay", "json")[0])
    assert "large-refund" in run_lines(here, blocks("replay", "sh")[1])[0]


# For operators.


async def test_a_backup_of_a_live_ledger_verifies(here):
    await support_chat(here)
    script = blocks("storage", "sh")[0]
    shell(script.splitlines()[0])
    assert run_lines(here, script, locate=False) == [here.cli("verify").output]


def test_setting_up_postgresql(make_world, postgres_server):
    script, world = blocks("storage#PostgreSQL", "sh")[0], make_world(postgres_server.new_database())
    variables = dict(zip(re.findall(r"(\w+)=", script), [world.ledger, str(world.keys)], strict=True))
    run_lines(world, script, locate=False, env=variables)
    assert denial(world.bridge(), "get_order") is None


async def test_rotating_a_key_under_a_running_worker(world):
    await support_chat(world)
    _, listed, _ = run_lines(world, blocks("keys", "sh")[0])
    await support_chat(world, world.bridges[0])
    assert len(set(re.findall(r"ed25519:\w+", listed))) == 2
    assert set(re.findall(r"ed25519:\w+", world.cli("verify").output)) == set(re.findall(r"ed25519:\w+", listed))


async def test_a_key_held_elsewhere(world):
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    kms = SimpleNamespace(
        sign=lambda Message, **_: {"Signature": key.sign(Message, ec.ECDSA(utils.Prehashed(hashes.SHA256())))}
    )
    names = await execute(blocks("keys", "python")[0], kms=kms, KEY="alias/spanseal", public_key_pem=pem)
    assert denial(world.bridge(signers=[names["signer"]]), "get_order") is None
    assert "Signed by aws-kms:" in world.cli("verify").output


# For reviewers.


@pytest.mark.parametrize(
    ("page", "path", "shown"), [("viewer", "", "delete_customer"), ("inbox", "approvals", "For Bob")]
)
def test_the_demo_is_served(here, page, path, shown):
    demo, serve = commands(blocks(page, "sh")[0])
    assert here.cli(*demo).exit_code == 0
    command = [sys.executable, "-m", "spanseal", *serve, "--port=0"]
    with running(command, env=here.environment() | {"BROWSER": "true"}, stdout=subprocess.PIPE) as process:
        assert shown in words(httpx.get(process.stdout.readline().split()[1] + path))


async def test_the_overview_counts_the_last_week(world):
    await support_chat(world)
    assert "no-deleting" in run_lines(world, blocks("viewer#The overview", "sh")[0])[0]


# For auditors.


@pytest.mark.parametrize(("page", "language"), [("auditing", "console"), ("tracing#Trace backends", "sh")])
async def test_verifying_a_trace_from_its_link(world, page, language):
    refund, _ = await support_chat(world)
    Path("Trace-8fc844.json").write_text(saved := jaeger_json(as_jaeger(world.spans())))
    script = re.sub(r".*grafana.*\n", "", blocks(page, language)[0])
    with Scripted() as jaeger:
        jaeger.serve(f"/api/traces/{refund.trace_id}", saved)
        link = {re.search(r"http://localhost:16686/\S+", script)[0]: f"{jaeger.url}/trace/{refund.trace_id}"}
        for said in run_lines(world, script, swap=link):
            assert said.startswith(f"Verified: Trace {refund.trace_id}: its ")
            assert f"{refund.decision_id}  refund: The rule small-refund of support v3 allowed it." in said


async def test_a_checkpoint_and_a_disclosure(here):
    bridge = here.bridge(ALLOW_ALL)
    assert denial(bridge, "refund", order=43, amount=480) is None
    shutil.copy(here.keys / "public-key.pem", ".")
    (checkpoint,), (disclosure,) = blocks("auditing#Checkpoints", "sh"), blocks("auditing#Disclosing one value", "sh")
    run_lines(here, checkpoint)
    assert "480" in run_lines(here, disclosure, swap={"dec_...": here.decisions()[0].decision_id})[-1]


def test_a_changed_name_is_caught(world):
    demo, change, verify = blocks("guarantees", "sh")[0].splitlines()
    run_lines(world, demo + "\n" + verify, locate=False)
    shell(change)
    assert re.match(r"(?s)FAILED.*dec_", run_lines(world, verify, 1, locate=False)[0])


async def test_a_verifier_written_from_the_format(world, capsys):
    refund, _ = await support_chat(world)
    shutil.copy(world.keys / "public-key.pem", "operator.pem")
    shutil.copy(world.export(refund), "refund.zip")
    exec(program := blocks("evidence-format", "python")[0], {})
    assert capsys.readouterr().out.split()[1::2] == world.types(refund)

    with zipfile.ZipFile(world.export(refund)) as bundle, zipfile.ZipFile("refund.zip", "w") as changed:
        changed.writestr("events.jsonl", bundle.read("events.jsonl").replace(b"user:alice", b"user:erin"))
    with pytest.raises(InvalidSignature):
        exec(program, {})
