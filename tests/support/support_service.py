"""What the tests of examples/support_service share."""

import base64
import sqlite3
from contextlib import closing, suppress

from support.openid import SECRET


def settings(url, model):
    return {
        "OPENAI_BASE_URL": model.url,
        "OPENAI_API_KEY": "test",
        "OPENAI_MODEL": "m",
        "SUPPORT_URL": url,
        "SUPPORT_CLIENT_ID": "support",
        "SUPPORT_CLIENT_SECRET": SECRET,
        "SUPPORT_COOKIE_KEY": "shared by the workers",
        "SPANSEAL_OIDC_SECRET": SECRET,
        "SPANSEAL_WEBHOOK_SECRET": "whsec_" + base64.b64encode(bytes(range(32))).decode(),
    }


def paid(world):
    """What has left the bank, as (decision id, order, cents)."""
    with closing(sqlite3.connect(world.folder / "bank.db")) as database, suppress(sqlite3.OperationalError):
        return database.execute("SELECT * FROM payments ORDER BY rowid").fetchall()
    return []
