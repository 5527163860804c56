"""`spanseal disclose` and `verify --disclosure`."""

import hashlib
import json
import shutil

import pytest

from support.traces import support_chat

ARGUMENTS = '{"amount": 25, "order": 7, "currency": "USD"}'
PROMPT = json.dumps([{"role": "user", "contents": [{"type": "text", "text": "Go"}]}])


@pytest.fixture
async def refund(world):
    return (await support_chat(world))[0]


def disclose(world, decision_id, field, value):
    path = world.folder / f"{field}.json"
    return world.cli("disclose", decision_id, field, "--value", value, "-o", path), path


def check(world, bundle, path):
    """As an auditor: with a public key, and neither the ledger nor the keys folder."""
    key = shutil.copy(world.keys / "public-key.pem", world.folder / "trusted.pem")
    return world.cli("verify", bundle, "--disclosure", path, "--key", key, locate=False)


@pytest.mark.parametrize(
    ("field", "value", "shown"),
    [
        ("arguments", ARGUMENTS, '"amount": 25'),
        ("arguments", ARGUMENTS.replace("25", "25.0"), '"amount": 25'),
        ("result", "refunded 25.0", '"refunded 25.0"'),
        ("result", "refunded 25.0\r\n", '"refunded 25.0"'),
        ("prompt", PROMPT, '"Go"'),
        ("reply", "Done.", '"Done."'),
    ],
)
def test_an_auditor_checks_a_value_with_no_secret(world, refund, field, value, shown):
    decision_id = refund.parent_decision_id if field in ("prompt", "reply") else refund.decision_id
    made, path = disclose(world, decision_id, field, value)
    assert made.exit_code == 0, made.output

    result = check(world, world.export(decision_id), path)
    assert (result.exit_code, shown in result.stdout) == (0, True), result.output
    assert world.cli_json("verify", decision_id, "--disclosure", path)["disclosures"][0]["field"] == field


def test_a_value_can_come_from_a_file(world, refund):
    (world.folder / "value").write_text(ARGUMENTS, encoding="utf-8-sig")
    made = world.cli_json("disclose", refund.decision_id, "arguments", "--file", world.folder / "value", "-o", "d.json")
    assert check(world, world.export(refund), made["file"]).exit_code == 0


def test_a_wrong_value_is_not_disclosed(world, refund):
    made, path = disclose(world, refund.decision_id, "arguments", ARGUMENTS.replace("25", "26"))
    assert (made.exit_code, path.exists()) == (1, False)


@pytest.mark.parametrize(
    ("edit", "status"),
    [
        (lambda d: d | {"value": d["value"] | {"amount": 2500}}, 1),
        (lambda d: d | {"salt": "00" * 32}, 1),
        (lambda d: d | {"field": "result"}, 1),
        (lambda d: d | {"event_id": "evt_0"}, 1),
        (lambda d: d | {"decision_id": "dec_0"}, 1),
        (lambda d: d | {"salt": d["salt"] + "7b"}, 2),
        (lambda d: d | {"value": float("nan")}, 2),
        (lambda d: d | {"note": "approved by the board"}, 2),
    ],
)
def test_an_edited_disclosure_fails(world, refund, edit, status):
    _, path = disclose(world, refund.decision_id, "arguments", ARGUMENTS)
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    assert check(world, world.export(refund), path).exit_code == status


@pytest.mark.parametrize(("amount", "status"), [("25.0", 0), ("25.000000000000000001", 1), ("1e" + "9" * 30, 2)])
def test_a_number_in_a_disclosure_counts_by_its_exact_value(world, refund, amount, status):
    _, path = disclose(world, refund.decision_id, "arguments", ARGUMENTS)
    path.write_text(path.read_text().replace('"amount": 25', f'"amount": {amount}'))
    assert check(world, world.export(refund), path).exit_code == status


def test_a_disclosure_cannot_show_a_reader_one_value_and_the_verifier_another(world, refund):
    _, path = disclose(world, refund.decision_id, "arguments", ARGUMENTS)
    path.write_text(path.read_text().replace('"amount"', '"amount": 2500, "amount"'))
    result = check(world, world.export(refund), path)
    assert (result.exit_code, "same key twice" in result.stderr) == (2, True)


async def test_a_salt_opens_no_other_commitment_even_to_the_same_value(world, refund):
    twin, _ = await support_chat(world)
    salt = json.loads(disclose(world, refund.decision_id, "result", "refunded 25.0")[1].read_text())["salt"]

    def opened(value):
        digest = hashlib.sha256(bytes.fromhex(salt) + value).hexdigest()
        return [e for e in (refund, twin) for body in world.events(e) if digest in json.dumps(body.payload)]

    assert opened(hashlib.sha256(b'"refunded 25.0"').digest()) == [refund]  # A result's commitment salts its digest.
    assert opened(b'{"amount":25,"currency":"USD","order":7}') == []


def test_what_cannot_be_disclosed_exits_2_with_the_cause(world, refund):
    def refusal(field="result"):
        made, path = disclose(world, refund.decision_id, field, "refunded 25.0")
        assert (made.exit_code, path.exists()) == (2, False)
        return made.stderr

    assert "in its parent run" in refusal("prompt")
    (world.keys / "commitment.secret").unlink()
    assert "commitment secret" in refusal()
    world.sql("UPDATE decisions SET seed = NULL")
    assert "was deleted" in refusal()


def test_a_disclosure_needs_its_decision_as_the_target(world, refund):
    _, path = disclose(world, refund.decision_id, "arguments", ARGUMENTS)
    assert [world.cli("verify", *t, "--disclosure", path).exit_code for t in ([], [refund.trace_id])] == [2, 2]
