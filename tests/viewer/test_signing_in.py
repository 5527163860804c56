"""Signing in to the inbox, against a real OpenID provider."""

import json
import re
from contextlib import closing
from functools import partial

import httpx
import pytest

from spanseal.approvals.desk import Desk
from spanseal.ledger.opening import open_writer
from spanseal.loopgrid.mirror import NoCore
from spanseal.policy.loader import load_policy
from spanseal.testing import call
from spanseal.viewer.inbox.openid import OpenId
from spanseal.viewer.inbox.pages import Inbox

from support.backends import Scripted
from support.openid import SECRET, provider, sign_in
from support.pages import answer, browse, headline, links, words
from support.postgres import free_port
from support.tokens import VERIFIED

PUBLIC = "https://approvals.example"  # The app is called in this process, so no request goes there.
PEOPLE = {
    "dana": {"name": "Dana <Ek>", "tenant": "acme", "groups": ["managers", *(f"{n:036}" for n in range(200))]},
    "gil": {"tenant": "globex", "groups": ["managers"]},
    "bob": {"tenant": "acme", "groups": ["support"]},
    "alice": {"tenant": "acme", "groups": ["managers"]},
    "kim": {"tenant": "acme", "email": "kim@example.com", "email_verified": True},
}
POLICY = """\
identity: {issuer: "ISSUER", audience: inbox, jwks: "ISSUER/jwks", prefix: "user:", scopes: [groups]}
rules:
  - {id: large, tools: [refund], effect: ask, expires: 2h,
     reviewer_when: "'managers' in reviewer.groups && (!has(claims.tenant) || reviewer.tenant == claims.tenant)"}
"""


@pytest.fixture(scope="module")
def issuer():
    with provider({"inbox": [f"{PUBLIC}{prefix}/approvals/callback" for prefix in ("", "/acme")]}, PEOPLE) as issuer:
        yield issuer


@pytest.fixture
async def path(world, issuer):
    """That of a call which waits."""
    bridge = world.bridge(POLICY.replace("ISSUER", issuer))
    with bridge.acting_for("user:alice", claims={"tenant": "acme", "name": "Alice Ahn"}):
        await world.agent(bridge, call("refund", order=7, amount=250)).run("Go")
    return f"/approvals/{world.decisions()[0].decision_id}"


@pytest.fixture
def inbox(world, issuer, path):
    with closing(open_writer(world.location)) as writer:

        def inbox(issuer=issuer, secret=SECRET, url=PUBLIC, claim="sub", **guards):
            policy = POLICY.replace("ISSUER", issuer).replace("inbox", "inbox" if secret else "public-inbox")
            identity = load_policy(
                world.policy(policy.replace("prefix:", f"claim: {claim}, prefix:"))
            ).settings.identity
            inbox = Inbox(Desk(writer, NoCore(), None, lambda: None), OpenId(identity, url, secret))
            pages = browse(world, inbox=inbox, hosts=["approvals.example"], **guards)
            pages.base_url, pages.door = PUBLIC, inbox.door
            return pages

        yield inbox


def to_provider(pages, path="/approvals"):
    return pages.get(pages.get(path).headers["location"]).headers["location"]


def callback_for(pages, name, path="/approvals"):
    with httpx.Client() as browser:
        return sign_in(browser, to_provider(pages, path), name)


def enter(pages, name, path="/approvals"):
    return pages.get(callback_for(pages, name, path), follow_redirects=True)


def test_a_link_leads_through_the_provider_to_its_call_and_the_review_is_verified(world, inbox, issuer, path):
    pages = inbox()
    assert httpx.URL(to_provider(pages)).params["code_challenge_method"] == "S256"

    page = enter(pages, "dana", path)

    assert (page.url.path, "Dana <Ek>" in words(page), "Alice Ahn user:alice" in words(page)) == (path, True, True)
    cookie = page.history[0].headers["set-cookie"]
    assert (cookie.startswith("__Host-"), "httponly; samesite=lax; secure" in cookie) == (True, True)
    assert len(cookie) < 1000
    assert headline(answer(pages, page, "approve")) == (200, "This call is approved")
    (review,) = world.payloads(world.decisions()[0], "human_approved")
    assert (review["reviewer"], review["assurance"], review["issuer"]) == ("user:dana", "verified", issuer)
    world.assert_bundles_verify()


@pytest.mark.parametrize("name", ["gil", "bob", "alice"])
def test_another_tenant_another_group_and_the_subject_see_nothing(inbox, path, name):
    pages = inbox()
    assert "No call waits" in enter(pages, name).text
    assert pages.get(path).status_code == 404


def test_a_claim_that_a_rule_reads_and_the_provider_does_not_give_is_logged_once_by_name(inbox, path, caplog):
    pages = inbox()
    assert ("No call waits" in enter(pages, "kim").text, pages.get(path).status_code) == (True, 404)
    assert re.findall(r"no `(\w+)` claim for user:kim", caplog.text) == ["groups"]


def test_people_can_be_named_by_a_claim_that_comes_only_from_user_info(inbox, caplog):
    assert "You answer as user:kim@example.com" in words(enter(inbox(claim="email"), "kim"))
    assert (enter(inbox(claim="email"), "dana").status_code, "no `email` claim" in caplog.text) == (403, True)


@pytest.mark.parametrize(("status", "shown"), [(503, 502), (401, 200), (200, 403)], ids=["down", "closed", "another's"])
def test_user_info_that_is_down_or_about_someone_else_signs_nobody_in(inbox, issuer, status, shown):
    with Scripted() as front:
        front.pages["/me"] = (status, {"Content-Type": "application/json"}, json.dumps({"sub": "gil"}))
        pages = inbox()
        to_provider(pages)
        pages.door._client.server_metadata["userinfo_endpoint"] = (
            f"{front.url}/me"  # The real one cannot be made to fail.
        )
        assert (enter(pages, "dana").status_code, "/me" in front.paths) == (shown, True)


def test_a_public_client_signs_in_without_a_secret(inbox, path):
    assert "amount250" in words(enter(inbox(secret=None), "dana", path))


def test_a_manager_who_comes_too_late_is_told_so_and_nothing_more(world, inbox, path):
    pages = inbox()
    enter(pages, "dana")
    world.cli("approvals", "reject", path.rpartition("/")[2], "--reviewer", "user:alice")
    page = pages.get(path)
    assert (headline(page), "alice" in page.text) == ((200, "This call was rejected"), False)


def test_a_call_that_has_ended_is_still_not_shown_to_another_tenant(world, inbox, path):
    dana, gil = inbox(), inbox()
    answer(dana, enter(dana, "dana", path), "reject")
    assert "user:alice" in dana.get(path).text
    assert re.findall("alice|dana|refund", enter(gil, "gil", path).text) == []


def test_another_tenant_is_not_told_that_an_approved_call_can_run_under_a_halt(world, inbox, path):
    dana, gil = inbox(), inbox()
    answer(dana, enter(dana, "dana", path), "approve")
    world.cli("halt", "--reason", "Fraud")
    page = enter(gil, "gil", path)
    assert (headline(page)[1], re.findall("can run|alice|dana|refund", page.text)) == ("This call is approved", [])


async def test_an_approval_given_without_a_token_is_not_shown_like_a_verified_one(world, inbox):
    bridge = world.bridge("rules: [{id: two, tools: [refund], effect: ask, approvals: 2, reviewers: ['*']}]")
    await world.agent(bridge, call("refund", order=8, amount=250)).run("Go")
    decision_id, pages = world.decisions()[-1].decision_id, inbox()
    world.cli("approvals", "approve", decision_id, "--reviewer", "user:lee")
    page = answer(pages, enter(pages, "dana", f"/approvals/{decision_id}"), "approve")
    assert re.search(r"Approved byuser:lee \(name asserted, not checked\) .* UTC Approved byuser:dana \d", words(page))


def test_under_a_prefix_it_works_whether_or_not_the_proxy_takes_that_off(inbox, path):
    pages = inbox(url=f"{PUBLIC}/acme/")
    page = enter(pages, "dana", f"/acme{path}")
    assert (page.url.path, pages.get(path).text) == (f"/acme{path}", page.text)
    assert pages.get("/acme/approvals/", follow_redirects=True).url == f"{PUBLIC}/acme/approvals"
    assert pages.get("/approvals/?a=1").headers["location"] == "../approvals?a=1"
    closed = pages.get(f"/acme{path}".replace("approvals", "decisions"))
    assert (closed.status_code, f"are at {PUBLIC}/acme/approvals" in closed.text) == (403, True)
    assert headline(answer(pages, page, "approve")) == (200, "This call is approved")


def test_two_inboxes_on_one_host_do_not_sign_each_other_out(inbox, path):
    one, other = inbox(), inbox(url=f"{PUBLIC}/acme")
    page = enter(one, "dana", path)
    other.cookies = one.cookies
    enter(other, "dana")
    one.cookies = other.cookies
    assert headline(answer(one, page, "approve")) == (200, "This call is approved")


def test_a_sign_in_that_comes_back_to_another_process_says_so(inbox, caplog):
    one, other = inbox(), inbox()
    callback = callback_for(one, "dana")
    other.cookies = one.cookies
    page = other.get(callback)
    assert (page.status_code, "on another server" in page.text, "sticky sessions" in caplog.text) == (403, True, True)


@pytest.mark.parametrize(("token", "status"), [(None, 403), ("correct-horse-battery", 401)])
def test_signing_in_opens_no_other_page_and_the_viewers_token_no_inbox(inbox, path, token, status):
    pages, decision = inbox(token=token), path.replace("approvals", "decisions")
    assert pages.get(path, headers={"Authorization": f"Bearer {token}"}).status_code == 303
    assert links(enter(pages, "dana"), "(approvals/dec_\\w+)") == [path[1:]]
    assert {pages.get(each).status_code for each in ("/", decision, f"{decision}/bundle.zip")} == {status}


def test_a_callback_works_once_and_only_in_the_browser_that_began_it(inbox):
    pages = inbox()
    callback, cookies = callback_for(pages, "dana"), dict(pages.cookies)
    get = partial(pages.get, follow_redirects=False)
    pages.cookies.clear()
    assert get(callback).status_code == 403
    mine = {"Cookie": "; ".join(map("=".join, cookies.items()))}
    assert [get(callback, headers=mine).status_code for _ in range(2)] == [303, 403]


def test_a_link_cannot_send_a_person_elsewhere_or_put_words_on_the_page(inbox):
    pages = inbox()
    with httpx.Client() as browser:
        callback = sign_in(browser, pages.get("/approvals/sign-in?call=//evil.example").headers["location"], "dana")
    assert pages.get(callback).headers["location"] == f"{PUBLIC}/approvals"
    page = pages.get("/approvals/callback?error=access_denied&error_description=Call+this+number")
    assert (page.status_code, "Call this number" in page.text) == (403, False)


def test_a_session_ends_with_its_token_and_the_answer_is_not_lost_silently(world, inbox, path, skip_ahead):
    pages = inbox()
    page = enter(pages, "dana", path)
    skip_ahead(minutes=61)
    result = answer(pages, page, "approve", "Receipt seen.")
    assert (headline(result), "Receipt seen." in result.text) == ((403, "Your answer was not recorded"), True)
    assert (pages.get(path).status_code, world.decisions()[0].reviewer) == (303, None)


def test_signing_out_ends_the_session_and_the_next_person_must_sign_in(world, inbox, path):
    pages = inbox()
    page, stolen = enter(pages, "dana", path), {"Cookie": "; ".join(map("=".join, pages.cookies.items()))}
    assert pages.post("/approvals/sign-out").status_code == 403
    assert inbox().post("/approvals/sign-out", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    key = re.search(r'name="key" value="(.*?)"', page.text)[1]

    assert headline(pages.post("/approvals/sign-out", data={"key": key}))[1] == "You are signed out"

    assert pages.get(path, headers=stolen).status_code == 303
    assert httpx.URL(to_provider(pages)).params["prompt"] == "login"
    enter(pages, "dana")
    assert (answer(pages, page, "approve").status_code, world.decisions()[0].reviewer) == (403, None)


def test_a_provider_that_is_down_or_refuses_the_secret_gets_a_sentence_and_a_log_line(inbox, caplog):
    page = inbox(issuer=f"http://127.0.0.1:{free_port()}").get("/approvals/sign-in")
    assert (page.status_code, "did not answer" in page.text) == (502, True)
    page = enter(inbox(secret="wrong"), "dana")
    assert (page.status_code, "invalid_client" in caplog.text) == (403, True)
    assert "the log of spanseal serve has the cause" in words(page)


def test_a_provider_whose_names_differ_for_each_application_is_refused(inbox):
    with provider({}, {}, ["pairwise"]) as issuer:
        page = inbox(issuer=issuer).get("/approvals/sign-in")
    assert (page.status_code, "differs for each application" in page.text) == (403, True)


@pytest.mark.parametrize(
    ("policy", "url", "cause"),
    [
        ("default: ask", PUBLIC, "no `identity` section"),
        (VERIFIED.replace("https:", "http:"), PUBLIC, "must be an https:// URL"),
        (VERIFIED.replace("login.example", "login.microsoftonline.com/acme/v2.0"), PUBLIC, "`oid`"),
        (VERIFIED, "http://approvals.example", "Only loopback may use http://"),
        (VERIFIED, f"{PUBLIC}/approvals/", "Leave /approvals off"),
        (VERIFIED, "", "go together"),
    ],
    ids=["no identity", "plain issuer", "pairwise", "plain url", "the inbox's url", "no url"],
)
def test_serve_says_why_it_cannot_start_an_inbox(world, policy, url, cause):
    result = world.cli("serve", "--inbox", "--policy", world.policy(policy), "--public-url", url)
    assert (result.exit_code, cause in result.output) == (2, True)
