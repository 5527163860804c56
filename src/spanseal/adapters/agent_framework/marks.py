"""What we write on approval requests and calls, and read back later. A mark never lets a call run."""

from agent_framework import Content

from spanseal.evidence.attributes import DECISION_ID

FOR_A_PERSON = "spanseal.for_a_person"  # The gate raised the request, so no rule of the application can answer it.
UNDECIDED = "spanseal.undecided"  # The request has no decision. If its call is ever made, the gate judges it then.
INVENTED = "spanseal.invented"  # On a call: the model was offered no such tool.


def claimed_decision(content: Content | None) -> str | None:
    claimed = content.additional_properties.get(DECISION_ID) if content else None
    return claimed if isinstance(claimed, str) else None


def is_for_a_person(content: Content) -> bool:
    return FOR_A_PERSON in content.additional_properties
