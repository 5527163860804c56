"""The examples in the manual's pages."""

import re

from support.world import ROOT


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text())
