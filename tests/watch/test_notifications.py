"""`spanseal watch --notify` and `--webhook`."""

import asyncio
import json
import os
import re
import shlex
import sys

import pytest
import requests
from apprise import Apprise
from markdown_it import MarkdownIt
from standardwebhooks import Webhook, WebhookVerificationError

from spanseal import Denied
from spanseal.evidence.events import Actor
from spanseal.evidence.halts import Halt
from spanseal.ledger.state import halts
from spanseal.testing import call
from spanseal.watch.messages import inert
from spanseal.watch.notices import channel_name

from support.backends import Scripted, running
from support.core import declare
from support.mail import mail_server
from support.manual import text_of
from support.traces import ALTER_A_VERDICT, approved_refund, support_chat
from support.waiting import until
from support.world import POLICY

SECRET, OTHER_SECRET = "whsec_" + "abcd" * 8, "whsec_" + "efgh" * 10 + "Zg=="
ANYONE = POLICY.replace('reviewers: ["user:dana"]', "expires: 1h")
TWO = POLICY.replace('reviewers: ["user:dana"]', "approvals: 2")
SLACK = "slack://TAAAA/BAAAA/CCCCC"
PAGE = text_of("watch#Notifications")


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("SPANSEAL_WEBHOOK_SECRET", SECRET)
    with Scripted() as server:
        server.serve("/hook", "")
        yield server


@pytest.fixture
def mail():
    with mail_server() as box:
        yield box


def watch(world, *flags):
    return world.cli("watch", "--once", "--reread", "never", "--state", world.folder / "watch.json", *flags)


def posted(world, host, *flags, status=0):
    """What one run of `watch` posts, checked by the convention's own library."""
    host.requests.clear()
    result = watch(world, "--webhook", f"{host.url}/hook", *flags)
    assert result.exit_code == status, result.output
    return [Webhook(SECRET).verify(body, dict(headers)) for _, headers, body in host.requests]


def gist(notices):
    return [(notice["type"], notice["data"].get("decision_id")) for notice in notices]


async def ask(world, bridge, subject="user:alice"):
    with bridge.acting_for(subject):
        await world.agent(bridge, call("refund", order=7, amount=250, currency="CANARY"), "Done.").run("Go")
    return world.decisions()[-1].decision_id


def answer(world, verb, decision_id, reviewer="user:dana"):
    assert world.cli("approvals", verb, decision_id, "--reviewer", reviewer, "--reason", "CANARY").exit_code == 0


def operate(bridge, step, *arguments):
    return bridge._embedded.writer.commit_blocking(lambda tx: step(tx, *arguments, Actor("human", "user:olga"))).value


async def test_a_host_hears_of_each_step_of_an_approval_and_of_no_value(any_world, host):
    world, bridge = any_world, any_world.bridge(TWO)
    assert posted(world, host) == []
    first, second = await ask(world, bridge), await ask(world, bridge)
    await support_chat(world, bridge)
    answer(world, "approve", first, "user:alice2")
    assert world.cli("approvals", "approve", first, "--reviewer", "user:alice").exit_code != 0
    answer(world, "approve", first)
    answer(world, "revoke", first)
    answer(world, "reject", second)

    notices = posted(world, host, "--public-url", "https://inbox.example/base/")

    steps = [("requested", first), ("requested", second), ("partly_approved", first), ("approved", first)]
    steps += [("revoked", first), ("rejected", second)]
    assert gist(notices) == [(f"approval.{step}", decision_id) for step, decision_id in steps]
    assert [notice["data"]["missing"] for notice in notices[:4]] == [2, 2, 1, 0]
    assert notices[3]["data"].items() >= {("reviewer", "user:dana"), ("rule_id", "large-refund"), ("tool", "refund")}
    assert notices[0]["data"]["url"] == f"https://inbox.example/base/approvals/{first}"
    assert all(f"`{field}`" in PAGE for field in notices[0]["data"])
    assert "CANARY" not in json.dumps(notices)
    assert posted(world, host) == []


async def test_a_first_start_tells_only_of_the_calls_that_still_wait(world, host, skip_ahead):
    await ask(world, world.bridge(ANYONE))
    await approved_refund(world)
    skip_ahead(hours=2)
    waiting = await ask(world, bridge := world.bridge(ANYONE))
    answer(world, "reject", await ask(world, bridge))
    operate(bridge, halts.impose, Halt("Long ago."))

    assert gist(posted(world, host)) == [("approval.requested", waiting)]
    assert posted(world, host) == []


async def test_an_address_that_is_added_later_gets_the_calls_that_wait(world, host):
    await approved_refund(world)
    waiting = await ask(world, world.bridge())
    assert watch(world).exit_code == 0
    assert gist(posted(world, host)) == [("approval.requested", waiting)]


@pytest.mark.parametrize("watched_first", [True, False], ids=["before the sweep", "after the sweep"])
async def test_an_expiry_is_told_once_whether_or_not_a_bridge_has_swept(any_world, host, skip_ahead, watched_first):
    world, bridge = any_world, any_world.bridge(ANYONE)
    unanswered, unused, rejected = [await ask(world, bridge) for _ in range(3)]
    answer(world, "approve", unused)
    answer(world, "reject", rejected)
    await approved_refund(world)
    assert gist(posted(world, host)) == [("approval.requested", unanswered)]
    skip_ahead(days=2)
    world.keep_time()

    notices = posted(world, host) if watched_first else []
    assert len(notices) == 2 * watched_first
    await support_chat(world)
    assert world.statuses()[:2] == ["denied", "denied"]

    assert sorted(gist(notices + posted(world, host))) == [("approval.expired", each) for each in (unanswered, unused)]


async def test_a_call_that_stops_waiting_in_place_is_told(world, host):
    bridge = world.bridge()
    posted(world, host)
    with pytest.raises(Exception, match="in time"):
        async with bridge.authorize("refund", {"amount": 250}, ask_timeout=0.05):
            pass
    assert [notice["type"] for notice in posted(world, host)] == ["approval.requested", "approval.expired"]


async def test_one_workspace_hears_of_its_own_calls_and_of_the_halts_that_reach_it(world, host):
    ours, theirs = world.bridge(workspace_id="eu"), world.bridge(traced=False)
    await ask(world, theirs)
    posted(world, host, "--workspace", "eu")
    own, _ = await ask(world, ours), await ask(world, theirs)
    imposed = [operate(ours, halts.impose, Halt("Fraud.", workspace=where)) for where in (None, "eu", "default")]
    for halt_id in imposed:
        operate(ours, halts.lift, halt_id, "Over.")

    first, *rest = posted(world, host, "--workspace", "eu")

    assert gist([first]) == [("approval.requested", own)]
    assert [(each["type"], each["data"]["halt_id"], each["data"]["reason"]) for each in rest] == [
        (kind, halt_id, reason)
        for kind, reason in (("halt.imposed", "Fraud."), ("halt.lifted", "Over."))
        for halt_id in imposed[:2]
    ]


async def test_replays_and_observed_calls_notify_nobody(world, host):
    await ask(world, world.bridge(mode="observe"))
    posted(world, host)
    await ask(world, world.bridge(mode="observe"))
    asked = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": '{"amount": 250}'}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [asked]}]
    (path := world.folder / "past.jsonl").write_text(json.dumps({"messages": messages}))
    await asyncio.to_thread(world.cli, "replay", path, "--policy", world.policy(POLICY))
    assert world.decisions()[-1].verdict == "human_approval_required"
    assert posted(world, host) == []


async def test_a_post_is_tried_again_under_its_id_and_with_either_secret(world, host, monkeypatch):
    waiting = await ask(world, world.bridge())
    monkeypatch.setenv("SPANSEAL_WEBHOOK_SECRET", f"{OTHER_SECRET} {SECRET}\n")
    host.pages["/hook"] = (307, {"Location": "/elsewhere"}, "")
    assert gist(posted(world, host, status=2)) == [("approval.requested", waiting)] * 3
    ids = {headers["webhook-id"] for _, headers, _ in host.requests}
    host.serve("/hook", "")

    assert len(posted(world, host)) == 1

    _, headers, body = host.requests[0]
    assert ids == {headers["webhook-id"]}
    Webhook(OTHER_SECRET).verify(body, dict(headers))
    with pytest.raises(WebhookVerificationError):
        Webhook("whsec_" + "ijkl" * 8).verify(body, dict(headers))


async def test_a_host_that_is_gone_gets_no_more_posts(world, host):
    await ask(world, world.bridge())
    host.pages["/hook"] = (410, {}, "/hook was retired")
    first, second = (watch(world, "--webhook", f"{host.url}/hook") for _ in range(2))

    assert (first.exit_code, second.exit_code, len(host.requests)) == (2, 2, 1)
    assert ("was retired" in first.stderr, "/hook " in first.stderr, "is off" in second.stderr) == (True, False, True)


async def test_a_host_is_left_alone_for_as_long_as_it_asks(world, host, skip_ahead):
    await ask(world, world.bridge())
    host.pages["/hook"] = (503, {"Retry-After": "600"}, "")
    assert [len(posted(world, host, status=2)) for _ in range(2)] == [1, 0]
    host.serve("/hook", "")
    skip_ahead(minutes=11)
    assert len(posted(world, host)) == 1


async def test_a_call_that_waits_is_told_from_the_archive_that_overtook_it(world, host):
    bridge = world.bridge()
    posted(world, host)
    waiting = await ask(world, bridge)
    assert world.cli("archive", "--before", "0s", "-o", "old.zip").exit_code == 0
    assert posted(world, host, status=2) == []
    assert gist(posted(world, host, "--archive", "old.zip")) == [("approval.requested", waiting)]


async def test_a_mail_server_that_fails_midway_gets_each_message_once(world, mail):
    bridge = world.bridge()
    watch(world, "--notify", mail.url)
    asked, mail.accepts = [await ask(world, bridge) for _ in range(2)], 1
    result = watch(world, "--notify", mail.url)
    assert (result.exit_code, "E-Mail did not take the message" in result.stderr) == (2, True)
    mail.accepts = 9

    assert watch(world, "--notify", mail.url).exit_code == 0

    assert [re.search(r"approvals show (\w+)", each.get_content())[1] for each in mail.messages] == asked
    assert "example.com" not in result.output + (world.folder / "watch.json").read_text()


@pytest.mark.parametrize(
    ("address", "is_password"),
    [
        ("mailtos://bot:{}@mail.example.com?to=a@example.com", True),
        ("mailtos://bot@example.com:{}:x@mail.example.com:587/a@example.com", True),
        ("mailtos://mail.example.com?user=bot&pass={}&to=a@example.com", True),
        ("mailtos://bot:secret@mail.example.com?to=Managers:{}@example.com", False),
        ("mailtos://mail.example.com:587/Managers:{}@example.com", False),
        ("https://example.com/hooks/team:{}@acme", False),
    ],
)
def test_addresses_are_one_only_if_they_differ_in_a_password(address, is_password):
    assert (channel_name("notify", address.format("eu")) == channel_name("notify", address.format("us"))) == is_password


async def test_a_message_names_a_command_or_a_page_that_can_show_its_call(world, mail, host):
    answered, flags = await ask(world, world.bridge()), ("--notify", mail.url)
    posted(world, host, *flags)
    mail.messages.clear()
    answer(world, "reject", answered)
    hosts = declare(world.bridge(None), "human_approval_required")["decision_id"]

    watch(world, *flags)

    commands = [re.search(r"See: spanseal (.*)", each.get_content())[1].split() for each in mail.messages]
    assert [world.cli(*command).exit_code for command in commands] == [0, 0]
    links = [notice["data"]["url"] for notice in posted(world, host, "--public-url", "https://inbox")]
    assert links == [f"https://inbox/approvals/{answered}", f"https://inbox/decisions/{hosts}"]


async def test_one_person_under_two_spellings_is_named_once(world, host):
    waiting = await ask(world, world.bridge(TWO))
    posted(world, host)
    for name in ("user:dana", "user:Dana"):
        answer(world, "approve", waiting, name)
    data = posted(world, host)[-1]["data"]
    assert (data["approved_by"], data["missing"]) == (["user:dana"], 1)


async def test_nobody_is_asked_about_a_call_that_expired_while_watch_was_down(world, mail, skip_ahead):
    bridge = world.bridge()
    watch(world, "--notify", mail.url)
    await ask(world, bridge)
    skip_ahead(days=2)
    watch(world, "--notify", mail.url)
    assert [each["Subject"] for each in mail.messages] == ["spanseal: The time for refund ran out"]


async def test_nobody_is_asked_about_a_call_that_has_its_answer_or_could_not_wait(world, mail, host):
    bridge = world.bridge()
    posted(world, host, "--notify", mail.url)
    answer(world, "reject", await ask(world, bridge))
    with pytest.raises(Denied), bridge.authorize("refund", {"amount": 250}):
        pass

    assert len(posted(world, host, "--notify", mail.url)) == 4

    titles = ["refund was rejected by user:dana", "refund was called off"]
    assert [each["Subject"] for each in mail.messages] == [f"spanseal: {title}" for title in titles]
    assert [each for each in mail.messages if "Valid until" in each.get_content()] == []


@pytest.mark.parametrize("edit", [ALTER_A_VERDICT, "DELETE FROM head"])
async def test_tampering_is_told_to_people_and_hosts_of_any_workspace(world, host, mail, edit):
    await support_chat(world)
    world.close()
    world.bridges.clear()
    world.sql(edit)
    (notice,) = posted(world, host, "--notify", mail.url, "--workspace", "eu", status=1)
    assert (notice["type"], notice["data"]["result"]) == ("ledger.alarm", "failed")
    assert [each["Subject"] for each in mail.messages] == ["spanseal: The evidence does not hold"]
    assert "altered" in mail.messages[0].get_content()


async def test_a_waiting_call_that_was_altered_behind_its_place_is_an_alarm(world, host):
    await ask(world, world.bridge())
    watch(world)
    world.sql("UPDATE events SET body = replace(body, 'large-refund', 'other-refund')")
    assert gist(posted(world, host, status=1)) == [("ledger.alarm", None)]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("user:dana", "user:dana"),
        ("get_order-2 (O'Neil), Zoë.", "get_order-2 (O'Neil), Zoë."),
        ("<!channel> @here <at>x</at>", "＜！channel＞ ＠here ＜at＞x＜／at＞"),
        ("[a](http://b.example)", "［a］(http：／／b．example)"),
        ("*a* _b_ `c` ~d~ #e &lt; :tada: x:tada:y", "＊a＊ ＿b＿ ｀c｀ ～d～ ＃e ＆lt; ：tada: x：tada:y"),
        ("a\nOpen: b\u202e", "a＼nOpen: b＼u202e"),
        ("x" * 500, "x" * 79 + "…"),
    ],
)
def test_a_name_stays_readable_and_does_nothing(name, shown):
    assert inert(name) == shown


async def test_slack_and_teams_get_a_link_that_works_and_no_mention_and_no_markup(world, host, monkeypatch):
    monkeypatch.setattr(type(Apprise.instantiate(SLACK)), "webhook_url", host.url)
    send = requests.Session.send

    def to_the_stand_in(session, request, **options):  # Which has no TLS.
        request.url = f"{host.url}/hook"
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", to_the_stand_in)
    host.serve("/hook", "ok")
    waiting = await ask(world, world.bridge(), subject="<!channel> <at>dana</at> *now*")
    inbox = "https://agent-approvals.example/a_b"
    for url in (SLACK, f"workflows://127.0.0.1:{host.server_port}/flow/signature"):
        assert watch(world, "--notify", url, "--public-url", inbox).exit_code == 0

    slack, teams = (json.loads(body) for _, _, body in host.requests)
    card = teams["attachments"][0]["content"]
    assert (slack["mrkdwn"], card["msteams"].get("entities")) == (False, None)
    in_slack, in_teams, link = slack["attachments"][0]["text"], card["body"][-1]["text"], f"{inbox}/approvals/{waiting}"
    assert f"Open: {link}\n" in in_slack
    # Cards take a part of CommonMark, which has links of this form, and no escapes.
    assert MarkdownIt().render(in_teams).startswith(f'<p><a href="{link}">Open in spanseal</a></p>\n<p>Needs:')
    assert "\\" not in card["body"][0]["text"] + in_teams
    for text in (in_slack, in_teams):
        assert ("＜！channel＞" in text, set("<*") & set(text)) == (True, set())
    assert "github" not in json.dumps([slack, teams])


@pytest.mark.parametrize(
    ("flags", "secret", "words"),
    [
        (["--webhook", "http://127.0.0.1:1"], "", "needs SPANSEAL_WEBHOOK_SECRET"),
        (["--webhook", "http://127.0.0.1:1"], "whsec_hunter22", "at least 24 random bytes"),
        (["--webhook", "hunter22"], SECRET, "must begin with http"),
        (["--notify", "nothing://hunter22"], "", "not one that Apprise knows"),
        (["--webhook", "http://127.0.0.1:1", "--public-url", "https://a:hunter22@b"], SECRET, "no login"),
        (["--workspace", "eu", "--json"], "", "apply only to"),
    ],
)
def test_a_mistake_is_refused_at_the_start_without_showing_a_secret(world, monkeypatch, flags, secret, words):
    world.bridge()
    monkeypatch.setenv("SPANSEAL_WEBHOOK_SECRET", secret)
    result = watch(world, *flags)
    assert (result.exit_code, words in result.stderr, "hunter22" in result.output) == (2, True, False)


async def test_the_examples_of_its_page_run(world, mail, host):
    command, sample, handler = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
    bridge, resumed = world.bridge(TWO), []
    command = [sys.executable, "-m", *shlex.split(command.splitlines()[1]), "--webhook", f"{host.url}/hook"]
    waiting = await ask(world, bridge)
    with running(command, env=world.environment() | {"SPANSEAL_NOTIFY": mail.url}):
        (message,) = until(lambda: mail.messages)
        answer(world, "reject", waiting)
        until(lambda: len(host.requests) == 2)

    particular = re.compile(r"dec_\w+|\d[\d :-]+ UTC")
    text = f"Subject: {message['Subject']}\n\n{message.get_content()}"
    assert particular.sub("", text).splitlines() == particular.sub("", sample).splitlines()
    exec(handler, names := {"os": os, "resume_later": resumed.append})
    for _, headers, body in host.requests:
        names["on_webhook"](body, dict(headers))
    assert resumed == [waiting]


def test_a_halts_mail_links_to_no_page_that_is_closed_to_managers(world, mail):
    bridge, flags = world.bridge(), ["--notify", mail.url, "--public-url", "https://approvals.example"]
    watch(world, *flags)
    halt_id = operate(bridge, halts.impose, Halt("Fraud."))
    watch(world, *flags)
    (body,) = [message.get_content() for message in mail.messages]
    assert ("https:" in body, f"See: spanseal show {halt_id}" in body, "Reason: Fraud." in body) == (False, True, True)
