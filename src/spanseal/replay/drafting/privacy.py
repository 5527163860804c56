"""Which recorded text may be written into a policy. It goes by the names of arguments and the look of values."""

import re
from itertools import takewhile

_IDENTIFYING = frozenset(
    """id ids uuid guid number no num nr code ref reference key sku handle slug order account customer user ticket
    invoice reservation booking patient employee uid userid accountid session tenant""".split()  # noqa: SIM905
)
_SECRET = frozenset(
    """password passwd pwd pass passphrase secret token auth authorization credential credentials pin otp cookie
    signature ssn iban card cvv cvc passport phone mobile tel zip zipcode postcode postal dob birth birthday lat
    latitude lon lng longitude apikey accesskey secretkey accesstoken authtoken passcode pw jwt bearer""".split()  # noqa: SIM905
)
_PERSONAL = frozenset(
    """name firstname lastname surname fullname nickname username login email mail address street city town
    location origin destination who to from cc bcc recipient sender owner author assignee reviewer contact
    person guest passenger member client gender sex religion ethnicity race nationality diagnosis condition
    medication drug manager doctor approver requester payee payer beneficiary""".split()  # noqa: SIM905
)
_FREE_TEXT = frozenset(
    """text message msg body content summary subject title description note comment reason thought query q search
    prompt question answer input value data""".split()  # noqa: SIM905
)
AMOUNTS = frozenset({"amount", "total", "price", "cost", "fee", "quantity", "qty", "count", "limit"})
_PREPOSITIONS = frozenset({"per", "to", "from", "for", "on"})
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CHOICE = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,23}|[a-z]{1,12} [a-z]{1,12}")
_NAME = re.compile(r"[^ +-].{0,39}")


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _singular(name: str) -> set[str]:
    return {form for word in words(name) for form in (word, word.removesuffix("s"), word.removesuffix("es"))}


def is_amount(name: str) -> bool:
    """`token_amount` and `price_per_ticket` are amounts, whatever their other words suggest. `price_id` is not."""
    first, *rest = words(name) or [""]
    head = [first, *takewhile(lambda word: word not in _PREPOSITIONS, rest)]
    return head[-1] in AMOUNTS


def name_under(holder: str, key: str) -> str:
    """The name by which an object's member is judged. Under `credentials`, a harmless key hides a secret too."""
    return holder if is_secret(holder) and key not in AMOUNTS else key


def is_quantity(name: str) -> bool:
    """Whether numbers under this name have a range, as `order_total` does, and `order_id` and `pin` do not."""
    last = "".join(words(name)[-1:])
    # `seats` and `max_tokens` are counts, but `ids` and `pins` are not.
    return is_amount(name) or not (last in _SECRET or last in _IDENTIFYING or last in ("ids", "pins", "secrets"))


def is_secret(name: str) -> bool:
    return not _SECRET.isdisjoint(_singular(name)) or words(name)[-1:] == ["key"]


def is_about_somebody(name: str) -> bool:
    """Whether text under this name is an identifier, a secret or a personal value."""
    last = _singular("".join(words(name)[-1:]))
    is_doer = re.search(r"ed by$", " ".join(words(name)))  # `approved_by`, but not `sort_by`.
    return is_secret(name) or bool(_PERSONAL & _singular(name) or _IDENTIFYING & last or is_doer)


def is_free_text(name: str) -> bool:
    return bool(_FREE_TEXT & _singular(name))


def is_private(name: str) -> bool:
    return is_about_somebody(name) or is_free_text(name)


def is_choice(value: str) -> bool:
    """Whether it looks like one of a tool's options, such as `economy` or `us-east-1`."""
    return bool(_CHOICE.fullmatch(value)) and is_plain_name(value)


def is_plain_name(text: str) -> bool:
    """Whether a key, folder or program has a name that a programmer gave it, and no id, address or random string."""
    is_random = len(re.findall(r"[a-z][A-Z]", text)) > 3 or re.search(r"[A-Za-z0-9]{25}", text)
    is_name = bool(_NAME.fullmatch(text)) and re.sub(r"[. +-]", "_", text).isidentifier()  # In any alphabet.
    return is_name and sum(map(str.isdigit, text)) <= 2 and not is_random and text.count(" ") < 2
