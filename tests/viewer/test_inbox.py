"""The inbox's pages, as one named person. Signing in has a file of its own."""

import re
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from markupsafe import Markup

from spanseal.approvals.desk import Desk
from spanseal.ledger.opening import open_writer
from spanseal.loopgrid.mirror import NoCore
from spanseal.testing import call
from spanseal.viewer.inbox import pages as inbox_pages
from spanseal.viewer.inbox.pages import Inbox
from spanseal.viewer.inbox.sessions import AsOneName
from spanseal.viewer.inbox.values import laid_out, preview

from support.core import declare
from support.pages import answer, browse, buttons, headline, links, words
from support.paused import LARGE, Paused
from support.world import POLICY

RULE = 'rules: [{id: large, tools: [refund], effect: ask, reviewers: ["user:*"], reason: It is large., expires: 4h}]'
NOT_YOURS = (404, "This call is not yours to answer")
NOT_RECORDED = "Your answer was not recorded."
TOKEN = "correct-horse-battery"


@pytest.fixture
def inbox_of():
    with ExitStack() as stack:

        def inbox_of(world, name="user:dana", workspace=None, lock_timeout=30, **guards):
            writer, door = (
                stack.enter_context(closing(open_writer(world.location, lock_timeout=lock_timeout))),
                AsOneName(name),
            )
            pages = browse(world, inbox=Inbox(Desk(writer, NoCore(), workspace, lambda: None), door), **guards)
            pages.follow_redirects, pages.door = True, door
            return pages

        yield inbox_of


async def pause(world, *arguments, **options):
    paused = Paused(world, lambda agent, message="Go", **options: agent.run(message, **options))
    await paused.start(*arguments, **options)
    paused.path = f"/approvals/{paused.id}"
    return paused


async def test_a_reviewer_sees_the_exact_call_and_approves_it_once_with_a_double_click(any_world, inbox_of):
    paused = await pause(any_world, policy=RULE)
    pages = inbox_of(any_world)
    assert links(pages.get("/approvals"), r"approvals/(dec_\w+)") == [paused.id]
    page = pages.get(paused.path)
    for expected in ("user:alice", "Rulelarge", "It is large.", "3 hours left", "amount250", "currencyUSD", "order7"):
        assert expected in words(page)

    results = [answer(pages, page, "approve", "Receipt\r\nseen. ") for _ in range(2)]

    assert [*map(headline, results)] == [(200, "This call is approved")] * 2
    (review,) = any_world.payloads(paused.id, "human_approved")
    assert (review["reviewer"], review["assurance"], review["reason"]) == ("user:dana", "asserted", "Receipt\nseen.")
    assert "No call waits" in pages.get("/approvals").text
    assert await paused.resume() == ["refunded 250.0"]
    assert headline(pages.get(paused.path))[1] == "This call was approved, and has started"
    any_world.assert_verifies()


async def test_an_argument_that_nobody_vouched_for_is_marked(world, inbox_of):
    paused = await pause(world, policy=RULE.replace("effect: ask", "when: '!vouched(args.order)', effect: ask"))
    assert "Check order with care" in words(inbox_of(world).get(paused.path))


async def test_an_archived_call_is_gone_also_from_an_inbox_that_has_shown_it(world, inbox_of, time_machine):
    paused = await pause(world, policy=RULE)
    pages = inbox_of(world)
    assert answer(pages, pages.get(paused.path), "reject").status_code == 200
    world.flush()
    time_machine.move_to(datetime.now(UTC) + timedelta(days=2))
    assert world.cli("archive", "--before", "1d", "-o", "old.zip").exit_code == 0
    for page in (pages.get(paused.path), inbox_of(world).get(paused.path)):
        assert (headline(page), "it was archived" in words(page)) == (NOT_YOURS, True)


async def test_nobody_else_sees_or_answers_it_or_learns_that_it_exists(world, inbox_of):
    paused = await pause(world, policy=POLICY.replace('"user:dana"', '"user:dana", "user:alice"'))
    hosts = declare(world.bridge(None), "human_approval_required")["decision_id"]
    before = world.types(paused.id)
    for pages in (inbox_of(world, "user:bob"), inbox_of(world, "user:alice"), inbox_of(world, workspace="globex")):
        assert "No call waits" in pages.get("/approvals").text
        others = [f"/approvals/{each}" for each in (hosts, world.decisions("run")[0].decision_id, "dec_0", "%00")]
        for path in (paused.path, *others):
            page = pages.get(path)
            assert (headline(page), page.text) == (NOT_YOURS, pages.get("/approvals/dec_0").text)
            key = pages.door.session(page.request).form_key
            assert headline(pages.post(path, data={"key": key, "answer": "reject"})) == NOT_YOURS
    assert (world.types(paused.id), world.statuses()) == (before, ["pending"] * 2)


async def test_two_people_approve_in_turn_and_each_sees_how_it_stands(world, inbox_of):
    paused = await pause(world, policy=RULE.replace("expires", "approvals: 2, expires"))
    dana, lee = inbox_of(world), inbox_of(world, "user:lee")

    first = answer(dana, dana.get(paused.path), "approve", "Fine.")

    assert (headline(first)[1], buttons(first)) == ("You approved this call", ["revoke"])
    assert "It needs 1 more approval before it can run." in words(first)
    assert "Taking it back ends the call for everyone." in words(first)
    assert "No call waits for your answer. You approved, others must too refund" in words(dana.get("/approvals"))
    assert "Approved byuser:dana Fine." in words(lee.get(paused.path))
    assert headline(answer(lee, lee.get(paused.path), "approve"))[1] == "This call is approved"


async def test_where_rules_share_the_approvals_the_page_says_whose_is_missing(world, inbox_of):
    insurer = "{id: value, tools: [refund], effect: ask, reviewers: [insurer]}]"
    paused = await pause(world, policy=RULE.replace("expires: 4h}]", f"approvals: 2}}, {insurer}"))
    dana, lee = inbox_of(world), inbox_of(world, "user:lee")
    assert "It needs at least 1 more approval" in words(answer(dana, dana.get(paused.path), "approve"))
    page = lee.get(paused.path)
    assert "2 approvals from user:* Still lacks 1. Yours counts. 1 approval from insurer Still lacks 1." in words(page)
    page = answer(lee, page, "approve")
    assert ("user:* Given. 1 approval from insurer Still lacks 1." in words(page), "at least" in page.text) == (
        True,
        False,
    )


async def test_rules_that_one_person_can_meet_together_do_not_read_as_their_sum(world, inbox_of):
    hours = '{id: hours, tools: [refund], effect: ask, reviewers: ["user:*"]}]'
    both = RULE.replace("expires: 4h}]", f"approvals: 2}}, {hours}")
    same, others = await pause(world, policy=both), await pause(world, policy=both.replace('*"]}]', 'd*"]}]'))
    pages = inbox_of(world)
    assert "Needs2 approvals Id" in words(pages.get(same.path))
    assert "In all, at least 2 approvals. One person counts for every rule" in words(pages.get(others.path))


async def test_an_approval_that_has_expired_is_not_signed_as_taken_back(world, inbox_of, skip_ahead):
    paused, pages = await pause(world, policy=RULE), inbox_of(world)
    approved = answer(pages, pages.get(paused.path), "approve")
    skip_ahead(hours=5)
    assert headline(answer(pages, approved, "revoke")) == (409, "This call has expired")
    again = world.cli("approvals", "revoke", paused.id, "--reviewer", "user:dana")
    assert ("has expired" in again.output, paused.incidents()) == (True, ["expired"])


async def test_a_person_finds_their_recent_answers_and_the_arguments_while_the_call_can_run(any_world, inbox_of):
    calls = [await pause(any_world, call("refund", order=n, amount=300 + n), RULE) for n in range(4)]
    approved, rejected, revoked, others = calls
    dana, lee = inbox_of(any_world), inbox_of(any_world, "user:lee")
    answer(dana, dana.get(approved.path), "approve", "Fine.")
    answer(dana, dana.get(rejected.path), "reject", "No <receipt>.")
    for paused in (revoked, others):
        answer(lee, lee.get(paused.path), "approve")
    answer(dana, dana.get(revoked.path), "revoke", "Wrong order.")
    await revoked.resume()

    listed = dana.get("/approvals")

    assert links(listed, r"approvals/(dec_\w+)") == [revoked.id, rejected.id, approved.id]
    assert re.findall(r"(\w+(?: back)?) by you, .*? UTC (.*?\.)", words(listed)) == [
        ("Taken back", "Wrong order."),
        ("Rejected", "No <receipt>."),
        ("Approved", "Fine."),
    ]
    assert re.findall(r"amount (\d+)", words(listed)) == ["300"]
    assert re.findall(r"Taken back byuser:dana (.*?\.)", words(lee.get(revoked.path))) == ["Wrong order."]
    assert "Rejected byuser:dana No <receipt>." in words(lee.get(rejected.path))
    assert re.search(rf"amount300.*Asked\d+ \w+ \d+, .*Id{approved.id}", words(dana.get(approved.path)))
    assert (approved.bridge.approvals.pending(), "No call waits" in any_world.cli("approvals", "list").stdout) == (
        [],
        True,
    )
    assert links(inbox_of(any_world, workspace="globex").get("/approvals"), r"approvals/(dec_\w+)") == []
    await approved.resume()
    assert any_world.sql("SELECT decision_id FROM approvals WHERE arguments IS NOT NULL") == [(others.id,)]


async def test_a_call_that_was_refused_says_why(world, inbox_of):
    paused, pages = await pause(world, policy=RULE), inbox_of(world)
    await paused.approve()
    await paused.resume(policy="rules: [{id: closed, effect: deny, reason: Refunds have closed.}]")
    assert "This call no longer waits Refunds have closed. It will not run." in words(pages.get(paused.path))


async def test_an_answer_that_a_locked_ledger_lost_is_not_said_to_be_recorded(world, inbox_of):
    paused, pages = await pause(world), inbox_of(world, lock_timeout=1)
    page = pages.get(paused.path)
    with closing(world.location.database(writable=True)) as database, database.transaction("write"):
        result = answer(pages, page, "approve", "Receipt seen.")
    assert (headline(result), "Receipt seen." in result.text) == ((503, "Your answer may not have been recorded"), True)
    assert buttons(pages.get(paused.path)) == ["reject", "approve"]


def test_a_preview_prefers_numbers_and_leaves_empty_values_for_last():
    arguments = {"a": "", "b": None, "c": "x" * 99, "from": "Oslo", "to": "Rome", "value": 2.5, "work": "Mona"}
    assert [name for name, _ in preview(arguments)] == ["value", "from", "to", "work"]


async def test_a_person_whose_approval_would_not_count_can_only_reject(world, inbox_of):
    paused = await pause(world, policy=POLICY + "  - {id: huge, tools: [refund], effect: ask, reviewers: [user:cfo]}")
    pages = inbox_of(world)
    page = pages.get(paused.path)
    assert buttons(page) == ["reject"]
    assert (answer(pages, page, "approve").status_code, world.statuses()) == (409, ["pending"])
    assert headline(answer(pages, page, "reject", "No receipt.")) == (200, "This call was rejected by you")
    assert await paused.resume() == ["refund was denied: A person rejected the call. No receipt."]


async def test_an_approval_is_taken_back(world, inbox_of):
    paused, pages = await pause(world), inbox_of(world)
    approved = answer(pages, pages.get(paused.path), "approve")
    assert headline(answer(pages, approved, "revoke")) == (200, "The approval was taken back by you")
    await paused.resume()
    assert world.ran == []


@pytest.mark.parametrize(
    ("meanwhile", "choice", "sentence"),
    [
        (["reject"], "approve", "This call was rejected by user:lee"),
        (["approve"], "reject", "This call is approved"),
        (["approve", "revoke"], "approve", "The approval was taken back by user:lee"),
        ([], "approve", "This call has expired"),
    ],
)
async def test_a_stale_page_gets_a_plain_sentence(world, inbox_of, skip_ahead, meanwhile, choice, sentence):
    paused, pages = await pause(world, policy=RULE), inbox_of(world)
    page = pages.get(paused.path)
    for command in meanwhile:
        world.cli("approvals", command, paused.id, "--reviewer", "user:lee")
    skip_ahead(hours=0 if meanwhile else 5)

    result = answer(pages, page, choice)

    assert (headline(result), NOT_RECORDED in result.text, "USD" in result.text) == (
        (409, sentence),
        True,
        meanwhile == ["approve"],
    )
    assert "user:dana" not in str(world.events(paused.id)[2:])


async def test_a_halted_call_says_that_it_cannot_run_yet(world, inbox_of):
    paused, pages = await pause(world), inbox_of(world)
    halt = world.cli_json("halt", "--tool", "refund", "--reason", "Fraud")["decision_id"]
    page = pages.get(paused.path)
    assert "halted" in words(pages.get("/approvals"))
    for shown in (page, answer(pages, page, "approve")):
        assert f"it cannot run until the halt is lifted. {halt}" in words(shown)


async def test_a_form_from_elsewhere_answers_nothing_and_no_page_is_framed_or_kept(world, inbox_of):
    paused, pages = await pause(world), inbox_of(world)
    responses = [pages.get(f"{paused.path}?answer=approve"), pages.get("/approvals"), pages.get("/approvals/x/y")]
    for key in ({}, {"key": ""}, {"key": "é"}):
        form = {"answer": "approve", "reason": "Call this number"} | key
        responses.append(pages.post(paused.path, data=form, headers={"Sec-Fetch-Site": "cross-site"}))
        assert (responses[-1].status_code, "Call this number" in responses[-1].text) == (403, False)
    assert pages.get(paused.path, headers={"Host": "rebound.example"}).status_code == 400
    assert pages.get(paused.path, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 403

    assert "human_approved" not in world.types(paused.id)
    for response in responses:
        policy, kept = (response.headers[name] for name in ("Content-Security-Policy", "Cache-Control"))
        assert ("frame-ancestors 'none'" in policy, "default-src 'none'" in policy, kept) == (True, True, "no-store")


async def test_a_reason_that_is_too_long_is_given_back(world, inbox_of):
    paused, pages = await pause(world), inbox_of(world)
    page, typed = pages.get(paused.path), "</textarea>\n" + "x" * 1000
    result = answer(pages, page, "approve", typed)
    assert ("limit of 1000 characters" in result.text, f"&lt;/textarea&gt;\n{'x' * 1000}<" in result.text) == (
        True,
        True,
    )
    assert (answer(pages, page, "approve", "x" * 200_000).status_code, answer(pages, page, "").status_code) == (
        413,
        400,
    )
    assert "human_approved" not in world.types(paused.id)


@pytest.mark.parametrize(
    ("damage", "sentence"),
    [
        ("UPDATE approvals SET arguments = (SELECT circumstances FROM approvals)", "was altered"),
        ("UPDATE decisions SET seed = NULL", "were erased"),
    ],
)
async def test_arguments_that_cannot_be_checked_are_neither_shown_nor_approved(world, inbox_of, damage, sentence):
    paused, pages = await pause(world), inbox_of(world)
    page = pages.get(paused.path)
    world.sql(damage)
    for result in (pages.get(paused.path), answer(pages, page, "approve")):
        assert (sentence in result.text, "USD" in result.text, "approve" in buttons(result)) == (True, False, False)
    assert "human_approved" not in world.types(paused.id)


async def test_a_long_list_shows_those_that_expire_first(world, inbox_of, monkeypatch):
    monkeypatch.setattr(inbox_pages, "MAX_LISTED_CALLS", 2)
    await pause(world, [LARGE, call("refund", order=8, amount=300), call("refund", order=9, amount=300)])
    page = inbox_of(world).get("/approvals")
    assert (len(links(page, r"approvals/(dec_\w+)")), "the 2 that expire first" in page.text) == (2, True)


async def test_the_inbox_is_off_unless_asked_for_and_needs_no_viewers_token(world, inbox_of):
    paused = await pause(world)
    assert browse(world).get("/approvals").status_code == 404
    pages = inbox_of(world, token=TOKEN)
    paths = ["/approvals", "/approvals/style.css", paused.path, "/", f"/decisions/{paused.id}", "/approvals.x"]
    assert [pages.get(path).status_code for path in paths] == [200, 200, 200, 401, 401, 401]
    assert pages.get(f"/approvals/%2e%2e/decisions/{paused.id}").status_code == 404


@pytest.mark.parametrize(
    "flags", [["--public-url", "http://localhost"], ["--allow-host", "x"], ["--host", "0.0.0.0"], ["--inbox"]]
)
def test_answering_without_a_sign_in_is_refused_where_others_could_reach_it(world, flags):
    result = world.cli("serve", "--inbox-as", "user:dana", *flags, env={"SPANSEAL_VIEWER_TOKEN": TOKEN})
    assert (result.exit_code, "makes every visitor that reviewer" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("<script>alert(1)</script>", "&lt;script&gt;alert(1)&lt;/script&gt;"),
        ("a\u202eb\u2066", "a[U+202E]b[U+2066]"),
        ("a\u200b\u200b\u3164\ufe0f\U000e0041\u00a0\ud800", "a[U+200B ×2][U+3164][U+FE0F][U+E0041][U+00A0][U+D800]"),
        ("U+202E", "U+202E"),
        ("Thanks ❤\ufe0f 👩\u200d💻 1\ufe0f\u20e3 \U0001fae8", "Thanks ❤\ufe0f 👩\u200d💻 1\ufe0f\u20e3 \U0001fae8"),
        ("❤\ufe0f\ufe0f 😀\u200d😀 1\ufe0f 🏴\U000e0041", "❤\ufe0f[U+FE0F] 😀[U+200D]😀 1[U+FE0F] 🏴[U+E0041]"),
        ("  a b\n\n\tc ", "[space ×2]a b[new line ×2][tab]c[space]"),
        ("  ", "[space ×2]"),
        ("שלום 東京", "שלום 東京"),
        ({"<b>\u200d": 1}, "&lt;b&gt;[U+200D]1"),
        (["250", "no", ""], "250 /(as text)/no /(as text)//empty text/"),
        ([True, False, None, [], {}], "/yes//no//nothing//an empty list//no fields/"),
        (-1234567.05, "-1234567.05"),
        (1e-07, "1e-07"),
    ],
    ids=ascii,
)
def test_a_value_is_shown_exactly_and_hides_nothing(value, shown):
    marked = re.sub(r"<mark[^>]*>(.*?)</mark>", r"[\1]", str(laid_out(value)))
    assert re.sub(r"<[^>]*>", "", re.sub(r"</?i>", "/", marked)) == shown


@pytest.mark.parametrize("piece", ["a\u200b\n", [12345, " a", None, {"k": []}]], ids=["text", "list"])
def test_a_large_value_makes_no_more_markup_objects_than_a_small_one(piece, monkeypatch):
    """Each costs microseconds, and the server answers nobody else meanwhile."""
    made, new = [], Markup.__new__
    monkeypatch.setattr(Markup, "__new__", lambda *arguments: made.append(1) or new(*arguments))
    laid_out(piece * 100)
    assert len(made) == 1
