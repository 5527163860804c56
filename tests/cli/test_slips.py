"""A slip on the command line is refused, where it would do something other than was meant."""

import pytest


@pytest.mark.parametrize(
    "line",
    [
        "erase --subject",
        "erase --subject user:alice --workspace",
        "halt --reason Fraud --workspace",
        "halt --lift",
        "report --csv --workspace",
        "verify --witnesses",
        "replay past.jsonl --policy",
        "replay past.jsonl --policy new.yaml --against",
        "watch --once --workspace",
        "serve --workspace",
    ],
)
def test_an_option_that_takes_one_value_does_not_drop_the_first_of_two(world, line):
    option = line.split()[-1]
    result = world.cli(*line.split(), "one", option, "two")
    assert (result.exit_code, f"{option} takes one value" in result.stderr) == (2, True), result.output
