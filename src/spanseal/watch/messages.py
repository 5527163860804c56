"""Puts notices into words, and sends them to people through Apprise."""

import logging
import re
import string
from urllib.parse import quote

from spanseal.audit.text import counted, printable
from spanseal.errors import BadInput
from spanseal.extras import needs_extra
from spanseal.watch.notices import Notice, channel_name
from spanseal.watch.sink import Undelivered

# In characters. Apprise cuts a message for Teams at 1,000.
MAX_NAME = 80
MAX_SENTENCE = 300

_TITLES = {
    "approval.requested": "{tool} waits for approval",
    "approval.partly_approved": "{tool} was approved by {reviewer}, and needs more approvals",
    "approval.approved": "{tool} was approved by {reviewer}",
    "approval.rejected": "{tool} was rejected by {reviewer}",
    "approval.revoked": "The approval of {tool} was revoked by {reviewer}",
    "approval.expired": "The time for {tool} ran out",
    "approval.ended": "{tool} was called off",
    "halt.imposed": "{by} halted calls",
    "halt.lifted": "{by} lifted a halt",
}
_ASKING = ("approval.requested", "approval.partly_approved")
_LASTING = (*_ASKING, "approval.approved", "halt.imposed")
_ALARMS = {"failed": "The evidence does not hold", "could not check": "The ledger is no longer watched"}
_LABELS = {
    "subject": "For",
    "agent": "Agent",
    "rule_id": "Rule",
    "approved_by": "Approved by",
    "tools": "Tools",
    "agents": "Agents",
    "subjects": "Subjects",
    "workspace": "Workspace",
    "workspace_id": "Workspace",
    "origin": "Ledger",
}
# An underscore inside a word, a colon as in user:dana, and a mark that ends a sentence are harmless too.
_MARK = re.compile(
    r"(?P<harmless>[-,'()]|(?<=[^\W_])_(?=[^\W_])|(?<=\w):(?=\w[^\s:]*(?:\s|$))|[.:;?!](?=\s|$))"
    rf"|[{re.escape(string.punctuation)}]"
)
_FULL_WIDTH = 0xFEE0  # From an ASCII mark to the one that looks like it.


class Messages:
    def __init__(self, url: str) -> None:
        try:
            import apprise
        except ImportError:
            raise BadInput(needs_extra("--notify", "notify")) from None
        logging.getLogger("apprise").disabled = True  # Its lines can quote the address, which is a secret.
        self.name = channel_name("notify", url)
        # Without the address of its logo, which would have each reader's client fetch it.
        self._apprise = apprise.Apprise(
            asset=apprise.AppriseAsset(app_id="spanseal", image_url_mask="", image_url_logo="")
        )
        if not self._apprise.add([url]):
            raise BadInput(
                "A --notify address is not one that Apprise knows, such as mailtos://USER:PASSWORD@HOST?to=ADDRESS or "
                "a Slack webhook's. `apprise -vv --dry-run -b test ADDRESS` says what is wrong with it."
            )

    def send(self, notice: Notice) -> None:
        if notice.overtaken:
            return  # It is too late to ask anyone, and a notice of why follows.
        # Given text for a service that takes only Markdown, as Teams does, Apprise would escape the link's own marks.
        markdown = self._apprise[0].resolve_format("text") == "markdown"
        title, body = in_words(notice, markdown)
        if not self._apprise.notify(body, title, body_format="markdown" if markdown else "text"):
            raise Undelivered(
                f"{self._apprise[0].service_name} did not take the message. `apprise -vv -b test ADDRESS` says why."
            )


def in_words(notice: Notice, markdown: bool) -> tuple[str, str]:
    """A title and a body. Every line begins with words of ours."""
    data = notice.data
    if notice.type == "ledger.alarm":
        title = _ALARMS[data["result"]]
        lines = [f"Found: {inert(' '.join(data['problems']), MAX_SENTENCE)}", "Next: run spanseal verify"]
    else:
        names = {key: inert(data.get(key) or "the host") for key in ("tool", "reviewer", "by")}
        command = "approvals show" if notice.has_arguments else "show"
        title = _TITLES[notice.type].format(**names)
        # A halt's page is the viewer's, which is closed to those who only sign in to the inbox.
        if not (url := data["url"]) or notice.type.startswith("halt."):
            lines = [f"See: spanseal {command} {inert(data['decision_id'])}"]
        else:
            lines = [f"[Open in spanseal]({quote(url, safe='%/:[]')})" if markdown else f"Open: {url}"]
    if notice.type in _ASKING:
        lines.append(f"Needs: {counted(data['missing'], 'more approval' if data['approved_by'] else 'approval')}")
    if notice.type in _LASTING and (until := data.get("expires_at") or data.get("until")):
        lines.append(f"Valid until: {inert(until[:10])} {re.sub(r'[^0-9:]', '', until[11:19])} UTC")
    if data.get("reason"):
        lines.append(f"Reason: {inert(data['reason'], MAX_SENTENCE)}")
    for key, label in _LABELS.items():
        if value := data.get(key):
            lines.append(f"{label}: {inert(', '.join(map(str, value)) if isinstance(value, list | tuple) else value)}")
    return f"spanseal: {title}", ("\n\n" if markdown else "\n").join(lines)


def inert(value: object, most: int = MAX_NAME) -> str:
    """No service finds a mention, a link or markup in it. Each escapes differently, so the marks themselves go."""
    text = printable(value)
    text = text if len(text) <= most else f"{text[: most - 1]}…"
    return _MARK.sub(lambda mark: mark["harmless"] or chr(ord(mark[0]) + _FULL_WIDTH), text)
