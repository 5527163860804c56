"""The viewer's pages and guards."""

import html
import re
from functools import partial
from urllib.parse import quote

import httpx
import pytest
from agent_framework import tool

from spanseal.audit.traces.backend import Backend
from spanseal.testing import call

from support.backends import Scripted, viewer
from support.pages import browse, headline, links
from support.traces import ALTER_A_VERDICT, approved_refund, as_jaeger, jaeger_json, support_chat
from support.world import ALLOW_ALL

TOKEN = "correct-horse-battery"


async def test_a_decision_page_leads_with_the_result_and_tells_who_did_what(any_world):
    entry = await approved_refund(any_world)
    pages = browse(any_world)

    page = pages.get(f"/decisions/{entry.decision_id}")

    assert headline(page) == (200, "This record is verified")
    assert re.findall(r"<li data-event.*\s*<p>(.*)</p>", html.unescape(page.text)) == [
        "support proposed refund for user:alice.",
        "The rule large-refund of support v3 asked for a person's approval.",
        'user:dana approved it (name asserted, not checked). Reason: "Damaged."',
        "refund was cleared to start.",
        "refund returned a result.",
    ]
    assert links(page) == [entry.parent_decision_id]
    assert links(page, r"traces/(\w+)") == [run.trace_id for run in any_world.decisions("run")]
    assert links(pages.get(f"/decisions/{entry.parent_decision_id}")) == [entry.decision_id]


async def test_each_view_verifies_afresh_and_shows_nothing_of_an_altered_decision(world):
    refund, _ = await support_chat(world)
    pages = browse(world)
    paths = [
        f"/decisions/{refund.decision_id}",
        f"/decisions/{refund.parent_decision_id}",
        f"/traces/{refund.trace_id}",
    ]
    assert [pages.get(path).status_code for path in paths] == [200] * 3

    world.sql(ALTER_A_VERDICT)

    for page in map(pages.get, [*paths, f"{paths[0]}/bundle.zip"]):
        assert (headline(page), "other-refund" in page.text) == ((409, "Verification failed"), False)
        assert page.headers["Cache-Control"] == "no-store"


async def test_a_trace_page_says_verified_only_when_its_spans_were_compared(world):
    refund, _ = await support_chat(world)
    spans = as_jaeger(world.spans())
    stray = {**spans[0], "spanID": "1", "operationName": "execute_tool x", "tags": {}}
    with Scripted() as backend:
        pages = browse(world, Backend(backend.url))

        def with_spans(served):
            backend.serve(f"/api/traces/{refund.trace_id}", jaeger_json(served))
            return headline(pages.get(f"/traces/{refund.trace_id}"))

        assert with_spans(spans) == (200, "This trace is verified")
        assert with_spans(spans[1:]) == (200, "This trace is verified, with warnings")
        assert with_spans([*spans, stray]) == (409, "Verification failed")
        assert with_spans([]) == (200, "Decisions intact, but spans not compared")


async def test_with_no_trusted_key_no_page_says_verified(world):
    refund, _ = await support_chat(world)
    for path in world.keys.iterdir():
        path.unlink()
    for path in (f"/decisions/{refund.decision_id}", f"/traces/{refund.trace_id}"):
        assert headline(browse(world).get(path)) == (200, "Intact, but signer not checked")


async def test_the_index_pages_through_a_filter(world):
    calls = [call("get_order", order=number) for number in range(60)]
    await world.agent(world.bridge(), calls, "Done.").run("Go")
    refund, denied = await support_chat(world)
    pages = browse(world)

    first = pages.get("/?tool=get_order")
    second = pages.get("/" + html.unescape(links(first, r'(\?[^"]*before[^"]*)')[0]))

    assert (len(links(first)), 'rel="next"' in second.text) == (50, False)
    assert links(first) + links(second) == [entry.decision_id for entry in world.decisions(tool="get_order")][::-1]
    assert links(pages.get("/?status=denied&tool=")) == [denied.decision_id]
    day = refund.created_at[:10]
    assert links(pages.get(f"/?subject=user:alice&tool=refund&from={day}&to={day}")) == [refund.decision_id]
    assert links(pages.get("/?to=2001-01-01")) == []
    assert "List them all" in pages.get(f"/decisions/{world.decisions('run')[0].decision_id}").text


async def test_a_bad_request_gets_a_page_that_names_the_cause(any_world):
    await support_chat(any_world)
    pages = browse(any_world)
    for path, status, words in [
        ("/?before=x", 400, "number of an event"),
        ("/?from=yesterday", 400, "A date must"),
        ("/?to=9999-12-31", 400, "A date must"),
        ("/?tool=%00%ff'--", 200, "No decisions match"),
        ("/find?id=hello", 400, "Enter a decision"),
        ("/decisions/dec_0%00", 404, "has no decision"),
        ("/traces/abc", 404, "no evidence"),
        ("/traces/xyz", 404, "hex digits"),
        ("/elsewhere", 404, "Nothing was found"),
    ]:
        page = pages.get(path)
        assert (page.status_code, words in page.text) == (status, True), path


async def test_a_bundle_is_offered_only_with_the_private_key(any_world):
    refund, _ = await support_chat(any_world)
    page, download = f"/decisions/{refund.decision_id}", f"/decisions/{refund.decision_id}/bundle.zip"
    pages = browse(any_world)
    assert download in pages.get(page).text
    (path := any_world.folder / "download.zip").write_bytes(pages.get(download).content)
    any_world.assert_bundle_verifies(path)

    for key in any_world.keys.glob("*.key"):
        key.unlink()
    pages = browse(any_world)
    assert headline(pages.get(page)) == (200, "This record is verified")
    assert (download in pages.get(page).text, pages.get(download).status_code) == (False, 403)


async def test_no_request_changes_the_ledger(world):
    refund, _ = await support_chat(world)
    pages, ledger, decision = browse(world), world.folder / "evidence.db", f"/decisions/{refund.decision_id}"
    world.close()
    before = ledger.read_bytes()

    for path in ("/", decision, f"{decision}/bundle.zip", f"/traces/{refund.trace_id}"):
        assert [pages.request(verb, path).status_code for verb in ("GET", "POST", "PUT", "DELETE")] == [200, *[405] * 3]

    assert ledger.read_bytes() + b"".join(log.read_bytes() for log in world.folder.glob("*-wal")) == before


async def test_a_link_in_a_request_is_never_fetched(world):
    refund, _ = await support_chat(world)
    with Scripted() as other:
        pages, link = browse(world), f"{other.url}/trace/{refund.trace_id}?uiFind=1"
        assert pages.get("/find", params={"id": link}).headers["Location"] == f"traces/{refund.trace_id}"
        assert pages.get(f"/traces/{refund.trace_id}", params={"jaeger": link, "url": link}).status_code == 200
    assert other.requests == []


def test_only_known_host_names_are_answered(world):
    world.bridge()
    pages = browse(world, hosts=["evidence.example"])
    known = ["localhost:8640", "127.0.0.1", "[::1]:8640", "Evidence.Example:443"]
    unknown = ["other.example", "localhost.other.example", "localhost:1:other.example", ""]
    assert [pages.get("/", headers={"Host": host}).status_code for host in known + unknown] == [200] * 4 + [400] * 4


async def test_a_token_guards_every_path(world):
    refund, _ = await support_chat(world)
    pages = browse(world, token=TOKEN)
    for path in ("/", f"/decisions/{refund.decision_id}/bundle.zip", f"/traces/{refund.trace_id}"):
        for wrong in ("", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Basic é", TOKEN):
            assert pages.get(path, headers={"Authorization": wrong.encode()}).status_code == 401
        assert pages.get(path, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
        assert pages.get(path, auth=("anyone", TOKEN)).status_code == 200


@pytest.mark.parametrize("token", ["", "short"])
def test_another_address_than_loopback_is_refused_without_a_good_token(world, token):
    result = world.cli("serve", "--host", "0.0.0.0", "--port", 0, env={"SPANSEAL_VIEWER_TOKEN": token})
    assert (result.exit_code, "Set SPANSEAL_VIEWER_TOKEN" in result.stderr) == (2, True)


def test_serve_says_why_it_cannot_start(world):
    assert "There is no ledger" in world.cli("serve", "--port", 0).stderr
    world.bridge()
    with Scripted() as taken:
        assert "Cannot listen" in world.cli("serve", "--port", taken.server_port).stderr
        assert "{trace_id}" in world.cli("serve", "--port", 0, "--trace-url", taken.url).stderr
    assert "http://" in world.cli("serve", "--port", 0, "--trace-url", "javascript:{trace_id}").stderr


async def test_serve_listens_on_loopback_and_applies_its_options(world):
    refund, _ = await support_chat(world)
    flags = ["--allow-host=evidence.example", "--trace-url=https://traces.example/t/{trace_id}"]
    with viewer(world, *flags, SPANSEAL_VIEWER_TOKEN=TOKEN) as url:
        get = partial(httpx.get, f"{url}/decisions/{refund.decision_id}", headers={"Host": "evidence.example"})
        assert (url.startswith("http://127.0.0.1:"), get().status_code) == (True, 401)
        assert f'href="https://traces.example/t/{refund.trace_id}"' in get(auth=("", TOKEN)).text


async def test_names_stay_text_on_every_page(world):
    name = '<img src=x onerror="alert(1)">\u2028\u202e🙂'
    bridge = world.bridge(ALLOW_ALL, workspace_id=name)
    with bridge.acting_for(name):
        await world.agent(
            bridge, call(name, order=1), "Done.", tools=[tool(world.get_order, name=name)], name=name
        ).run("Go")
    (entry,), pages = world.decisions(), browse(world)

    paths = [f"/decisions/{entry.decision_id}", f"/decisions/{entry.parent_decision_id}", f"/traces/{entry.trace_id}"]
    statuses = dict.fromkeys([*paths, f"/?subject={quote(name)}"], 200) | {f"/decisions/{quote(name)}": 404}
    for path, status in statuses.items():
        page = pages.get(path)
        assert not re.search("<img|\u2028|\u202e", page.text)
        shown = r'<img src=x onerror="alert(1)">\u2028\u202e🙂' in html.unescape(page.text)
        assert (page.status_code, shown) == (status, True), path
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    said = world.cli("verify", entry.trace_id).stdout
    assert (r"\u2028\u202e🙂" in said, "\u2028" in said) == (True, False)


async def test_one_decisions_id_cannot_be_made_to_lead_to_another(world):
    allowed, denied = await support_chat(world)
    world.sql("UPDATE decisions SET decision_id = 'hidden' WHERE decision_id = ?", denied.decision_id)
    world.sql("INSERT INTO core_ids VALUES (?, ?)", allowed.decision_id, denied.decision_id)

    assert headline(browse(world).get(f"/decisions/{denied.decision_id}")) == (409, "Verification failed")
    for command in ("verify", "show"):
        assert "never sent to Core" in world.cli(command, denied.decision_id).output


async def test_an_ungoverned_call_is_a_warning_on_its_page_and_in_verify(world):
    world.bridge()
    await world.agent(None, call("get_order", order=7), "Done.").run("Go")
    (entry,) = world.decisions()

    page = browse(world).get(f"/decisions/{entry.decision_id}")

    assert headline(page) == (200, "This record is verified, with warnings")
    assert "it ran without passing the gate" in page.text
    assert [world.cli("verify", entry.decision_id, *flags).exit_code for flags in ((), ("--strict",))] == [0, 1]
