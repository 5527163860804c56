"""Every state of a decision, on every surface that tells it, from one table."""

import json
from asyncio import CancelledError
from contextlib import ExitStack, closing, suppress
from contextvars import copy_context
from functools import partial
from typing import NamedTuple

import pytest

from spanseal import Denied
from spanseal.approvals.desk import Desk
from spanseal.evidence.events import timestamp
from spanseal.ledger.opening import open_writer
from spanseal.loopgrid.mirror import NoCore
from spanseal.testing import call
from spanseal.viewer.inbox.pages import Inbox
from spanseal.viewer.inbox.sessions import AsOneName

from support.pages import browse
from support.paused import Paused
from support.serving import open_report, served
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

POLICY = """\
id: support
version: 3
default: allow
retain: [{tools: [refund, get_order, delete_order], for: 400d}]
rules:
  - {id: no-deleting, tools: [delete_order], effect: deny}
  - {id: hurried, tools: [refund], when: args.amount == 1, effect: ask, reviewers: ["user:*"], expires: 1s}
  - {id: large, tools: [refund], when: args.amount > 100, effect: ask, reviewers: ["user:*"]}
"""


class Told(NamedTuple):
    """In a sentence, {halt} and {lift} stand for the ids of those decisions."""

    state: str
    status: str
    sentence: str
    reviewer: str | None = None
    inbox: str | None = None  # The heading there, for a call that asked.
    halt: bool = False
    erased: bool = False


DANA, ERIN = "user:dana", "user:erin"
# fmt: off
TABLE = {
    "ran": Told("executed", "executed", "It ran and returned."),
    "failed": Told("failed", "failed", "It ran and failed."),
    "running": Told("started", "started", "It was cleared to run, and no result is recorded."),
    "cancelled": Told("unknown", "unknown", "It may or may not have acted."),
    "ungoverned": Told("ungoverned", "ungoverned", "Nobody authorized it."),
    "denied": Told("denied", "denied", "The rule no-deleting of support v3 denied it."),
    "waiting": Told("pending", "pending", "It waits until", inbox="refund"),
    "approved": Told("approved", "pending", "It may run until", DANA, "This call is approved"),
    "used": Told("executed", "executed", "It ran and returned.", DANA, "This call was approved, and has started"),
    "rejected": Told("rejected", "rejected", "user:erin rejected it", ERIN, "This call was rejected by user:erin"),
    "revoked": Told("revoked", "denied", "user:erin then revoked", ERIN, "The approval was taken back by user:erin"),
    "expired": Told("expired", "denied", "The request expired unanswered", inbox="This call has expired"),
    "erased": Told("executed", "executed", "Its values were erased", erased=True),
    "erased while waiting": Told("denied", "denied", "Its values were erased", None, "no longer waits", erased=True),
    "waiting under a halt": Told("pending", "pending", "while the halt {halt} is in force", None, "refund", halt=True),
    "approved under a halt": Told("halted", "pending", "while the halt {halt} is in force", DANA, "halt", halt=True),
    "approved after a halt": Told("approved", "pending", "It may run until", DANA, "This call is approved"),
    "denied by a halt": Told("denied", "denied", "The halt {halt} denied it.", halt=True),
    "halt in force": Told("in force", "completed", "This halt is in force until it is lifted."),
    "halt lifted": Told("lifted", "completed", "This halt was lifted by {lift}."),
    "halt ended": Told("ended", "completed", "This halt ended at"),
}
# fmt: on


async def one_of_each(world, running):
    """The id of a decision for each row of the table."""
    bridge, ids = world.bridge(POLICY), {}

    def halt(*options):
        return world.cli_json("halt", "--reason", "Fraud", *options)["decision_id"]

    def direct(tool, subject="user:alice", error=None):
        with (
            bridge.acting_for(subject),
            suppress(Denied, KeyError, CancelledError),
            bridge.authorize(tool, {"order": 7}),
        ):
            if error:
                raise error
        return world.decisions()[-1].decision_id

    async def ask(name, *, subject="user:alice", amount=250, approved=None, by=DANA):
        paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
        # With a retained look-up beside it, so that an archive keeps the call even once it is erased.
        agent = world.agent(bridge, call("get_order", order=7), call("refund", order=7, amount=amount), "Done.")
        session = agent.create_session()
        with bridge.acting_for(subject):
            (paused.request,) = (await agent.run("Go", session=session)).user_input_requests
        paused.bridge, paused.tools, paused.snapshot = bridge, None, json.dumps(session.to_dict())
        ids[name] = paused.request.additional_properties["loopgrid.decision_id"]
        if approved is not None:
            await paused.approve(approved=approved, reviewer=by)
        return paused

    ids["archived"] = direct("ping")
    await ask("expired", amount=1)
    ids["halt ended"] = halt("--tool", "nothing", "--for", "1s")
    over = world.payloads(ids["halt ended"], "decision_created")[0]["proposed_action"]["until"]
    ids |= {"ran": direct("get_order"), "failed": direct("get_order", error=KeyError), "denied": direct("delete_order")}
    running(bridge.authorize("get_order"))
    ids["running"] = world.decisions()[-1].decision_id
    ids["cancelled"] = direct("get_order", error=CancelledError)
    await ask("waiting")
    await ask("approved", approved=True)
    await (await ask("used", approved=True)).resume()
    await ask("rejected", approved=False, by=ERIN)
    await ask("revoked", approved=True)
    bridge.approvals.revoke(ids["revoked"], reviewer=ERIN)
    with bridge.run("support"):
        direct("get_order")
        ids["erased"] = direct("get_order")
        await world.agent(None, call("get_order", order=7), "Done.").run("Go")
        ids["ungoverned"] = world.decisions()[-1].decision_id
    await ask("erased while waiting")
    erased = world.cli("erase", "--decision", ids["erased"], "--decision", ids["erased while waiting"], "--no-vacuum")
    assert erased.exit_code == 0, erased.output
    await ask("waiting under a halt", subject="user:bob")
    await ask("approved under a halt", subject="user:bob", approved=True)
    await ask("approved after a halt", subject="user:carol", approved=True)
    ids["halt in force"], ids["halt lifted"] = halt("--subject", "user:bob"), halt("--subject", "user:carol")
    ids["denied by a halt"] = direct("get_order", "user:bob")
    until(lambda: timestamp() > over)
    ids["lift"] = world.cli_json("halt", "--lift", ids["halt lifted"])["decision_id"]
    return ids


@pytest.fixture
def running(any_world):
    """Holds a call open until the test has ended."""
    apart, stack = copy_context(), ExitStack()
    yield partial(apart.run, stack.enter_context)
    apart.run(stack.close)


def by_id(result):
    return {row["decision_id"]: row for row in map(json.loads, result.stdout.splitlines())}


async def text_of(locator):
    return " ".join((await locator.inner_text()).split())


@pytest.mark.parametrize("moved", [False, True], ids=["whole", "archived"])
async def test_every_surface_tells_the_same_state(any_world, moved, tab, running, subtests):
    world, ids = any_world, await one_of_each(any_world, running)
    source = [world.folder / "old.zip"] if moved else []
    if moved:
        assert world.cli("archive", "--before", "0s", "-o", *source).exit_code == 0
    log = by_id(world.cli("log", "--json")) | by_id(world.cli("log", "--json", "--kind", "halt"))
    table = world.cli("log").stdout + world.cli("log", "--kind", "halt").stdout
    report = by_id(world.cli("report", *source, "--json"))
    await open_report(tab, world, *source)
    printed = [" ".join(row.split()) for row in await tab.locator("#calls tbody tr").all_inner_texts()]
    with closing(open_writer(world.location)) as writer:
        inbox = Inbox(Desk(writer, NoCore(), None, lambda: None), AsOneName("user:frank"))
        with served(browse(world, inbox=inbox)) as url:
            await tab.goto(url)
            listed = [" ".join(row.split()) for row in await tab.locator("tbody tr").all_inner_texts()]
            for name, told in TABLE.items():
                with subtests.test(name):
                    decision_id, halt_id = ids[name], ids["halt in force"] if told.halt else None
                    sentence = told.sentence.format(halt=halt_id, lift=ids["lift"])
                    fields = {"state": told.state, "status": told.status, "halt": halt_id, "erased": told.erased}
                    shown, verified = world.cli_json("show", decision_id), world.cli_json("verify", decision_id)
                    for document in (log[decision_id], shown["summary"], verified):
                        assert {key: document[key] for key in fields} == fields
                    assert log[decision_id]["reviewer"] == told.reviewer
                    assert (
                        decision_id
                        in world.cli("log", "--status", told.state, "--kind", shown["summary"]["kind"]).stdout
                    )

                    heading, line = world.cli("show", decision_id).stdout.splitlines()[:2]
                    assert (heading.endswith(f"  {told.state}"), sentence in line) == (True, True), line

                    rows = [
                        next(row for row in table.splitlines() if row[21:].startswith(decision_id)),
                        next(row for row in listed if row.endswith(decision_id)),
                    ]
                    if not name.startswith("halt"):
                        rows.append(next(row for row in printed if decision_id in row))
                        fields["status"] = "expired" if told.state == "expired" else told.status
                        assert {key: report[decision_id][key] for key in fields} == fields
                        assert report[decision_id]["reviewers"] == list(filter(None, [told.reviewer]))
                    for row in rows:
                        assert f" {told.state} " in f"{row} "
                        assert all(each in row for each in filter(None, (halt_id, told.reviewer))), row
                        assert ("erased" in row) == told.erased, row

                    await tab.goto(f"{url}/decisions/{decision_id}")
                    doubt = ", with warnings" * (told.state in ("started", "unknown", "ungoverned"))
                    assert await text_of(tab.locator("h1")) == f"This record is verified{doubt}"
                    assert (
                        await tab.locator(".lead .badge").all_inner_texts() == [told.state] + ["erased"] * told.erased
                    )
                    assert sentence in await text_of(tab.locator(".lead p"))
                    assert await tab.locator(f".lead a[href$='{ids['halt in force']}']").count() == told.halt

                    if told.inbox:
                        await tab.goto(f"{url}/approvals/{decision_id}")
                        said = await text_of(tab.locator("main"))
                        assert told.inbox in (said if told.state == "halted" else await text_of(tab.locator("h1")))
                        assert (ids["halt in force"] in said, "erased" in said) == (told.halt, told.erased), said

            if moved:
                for path in ("/", "/?tool=ping", f"/decisions/{ids['archived']}"):
                    await tab.goto(url + path)
                    assert "old.zip" in await text_of(tab.locator("main"))
                for command in (["log", "--tool", "ping"], ["show", ids["archived"]], ["report", "--json"]):
                    assert "old.zip" in world.cli(*command).output
                assert report[ids["archived"]]["state"] == "executed"
