"""`spanseal disclose`."""

from pathlib import Path
from typing import get_args

import click

from spanseal.audit.text import read_text
from spanseal.audit.verifying.disclosure import MAX_VALUE_BYTES, check_disclosure, make_disclosure
from spanseal.audit.verifying.ledger import LedgerAudit
from spanseal.audit.verifying.trust import Trust
from spanseal.cli.options import FILE, json_option, keyring_of, location_options
from spanseal.cli.output import say, say_json
from spanseal.errors import BadInput
from spanseal.evidence.commitments import Field
from spanseal.files import whole_file
from spanseal.ledger.keyring import public_keys_in
from spanseal.ledger.location import Location


@click.command()
@click.argument("decision_id", metavar="ID")
@click.argument("field", type=click.Choice(get_args(Field)))
@click.option("--value", help="The value, as JSON or plain text.")
@click.option("--file", "value_file", type=FILE, help="A file that holds the value.")
@click.option("-o", "--output", type=FILE, required=True, help="The disclosure file to write.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@location_options
@json_option
def disclose(
    decision_id: str,
    field: Field,
    value: str | None,
    value_file: Path | None,
    output: Path,
    force: bool,
    location: Location,
    as_json: bool,
) -> None:
    """Prove one value of a decision to an auditor.

    You supply the value from your own records. The file that you get holds it and its salt, and reveals no
    other value. It needs the commitment secret in the keys folder.
    """
    if (value is None) == (value_file is None):
        raise click.UsageError("Give the value with either --value or --file.")
    keyring = keyring_of(location)
    text = read_text(value_file, MAX_VALUE_BYTES) if value_file else str(value)
    with location.read() as records:
        entry = records.entry(decision_id)
        events = LedgerAudit(records, Trust(public_keys_in(location.keys))).decision(entry).events
        seed = records.seed(entry)
    if not isinstance(seed, bytes):
        raise BadInput(f"The seed of {decision_id} was deleted, so none of its values can be disclosed.")
    disclosure = make_disclosure(events, keyring.secret().salts(seed), field, text)
    with whole_file(output, force=force, private=True) as file:
        file.write(disclosure.dump())
    if as_json:
        names = {"decision_id": disclosure.decision_id, "event_id": disclosure.event_id}
        say_json(names | {"field": field, "file": str(output)})
    else:
        say(f"Wrote {output}, which holds {check_disclosure(disclosure, events)} in the clear. To check it:")
        say(f"  spanseal verify BUNDLE.zip --disclosure {output} --key public-key.pem")
