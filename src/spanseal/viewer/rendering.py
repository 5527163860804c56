"""Fills a page's template, so that recorded text stays text."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from spanseal.audit.reports.listing import verdict_word
from spanseal.audit.text import counted, gist, printable
from spanseal.audit.verifying.timeline import story
from spanseal.evidence.canonical import label
from spanseal.evidence.times import to_seconds

_TEMPLATES = Environment(
    loader=PackageLoader("spanseal.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Escaping keeps markup out. This keeps out the characters that would reorder or hide text.
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
)
_TEMPLATES.globals |= {"story": story, "counted": counted, "gist": gist}
_TEMPLATES.filters |= {
    "verdict": verdict_word,
    "with_code": lambda text: Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text))))),  # noqa: S704
    "segment": lambda value: quote(label(value), safe=""),
    "moment": to_seconds,
    "json_lines": lambda value: json.dumps(value, indent=2, ensure_ascii=False).split("\n"),
}


def _linked(text: str, decision_ids: Iterable[str | None], root: str) -> Markup:
    """Only these ids become links. Any other is someone's own words."""
    wanted, link = set(decision_ids), Markup('<a class="id" href="{0}decisions/{1}">{1}</a>')
    parts = re.split(r"(dec_[0-9A-Za-z_]+)", printable(text))
    return Markup().join(link.format(root, part) if n % 2 and part in wanted else part for n, part in enumerate(parts))


_TEMPLATES.filters["linked"] = _linked


def page(request: Request, name: str, status: int = 200, **values: Any) -> Response:
    root = "../" * (request.scope["path"].count("/") - 1) or "./"  # Relative, so that any proxy's prefix works.
    html = _TEMPLATES.get_template(f"{name}.html").render(
        values, root=root, has_inbox=request.app.state.has_inbox, now=datetime.now(UTC)
    )
    return HTMLResponse(html, status)
