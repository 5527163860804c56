"""The keys of a policy file. docs/policy.md explains them."""

from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from spanseal.evidence.times import duration
from spanseal.policy.document import Unquoted
from spanseal.policy.protocol import Effect


def _printable(text: str) -> str:
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("it holds a NUL or half a surrogate pair.")
    return text


def pattern(text: str) -> str:
    # Each of these would make a deny rule quietly match nothing.
    if "," in text and "=" not in text:
        raise ValueError("it holds a comma. Write several patterns as a list: [one, two].")
    if text != text.strip() or set(text) & set("\u2018\u2019\u201c\u201d\u200b\ufeff"):
        raise ValueError("it holds curly quotes, a stray space or an invisible character.")
    return text


def tool_pattern(text: str) -> str:
    if any(character.isspace() for character in text):
        raise ValueError("a pattern has no spaces. Separate patterns with commas: [one, two]. A ? matches a space.")
    return text


def _one_audience(text: str) -> str:
    if "," in text or "*" in text:
        raise ValueError("it names one service, exactly. Write an entry for each.")
    return pattern(text)


def not_null(value: object) -> object:
    if isinstance(value, Unquoted) and value.lower() in ("null", "~"):
        raise ValueError("null would be read as a name. Leave the key out, or put the name in quotes.")
    return value


def _or_expression(value: object, as_number: ValidatorFunctionWrapHandler) -> object:
    """Text that is no number is left as it is, to be compiled."""
    try:
        Decimal(str(value))
    except InvalidOperation:
        if value and isinstance(value, str):
            return _printable(value)
    return as_number(value)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _none_if_blank(value: object) -> object:
    return [] if value == "" else value


Text = Annotated[str, Field(min_length=1), AfterValidator(_printable)]
Name = Annotated[Text, Field(max_length=96)]
Pattern = Annotated[Text, AfterValidator(pattern), BeforeValidator(not_null)]
Names = Annotated[list[Pattern], Field(min_length=1), BeforeValidator(_listed)]
Tools = Annotated[list[Annotated[Pattern, AfterValidator(tool_pattern)]], Field(min_length=1), BeforeValidator(_listed)]
Duration = Annotated[timedelta, BeforeValidator(duration)]
Amount = Annotated[Decimal, Field(ge=0, lt=10**30)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Selection(Section):
    """The keys that choose calls."""

    id: Name
    tools: Tools | None = None
    subjects: Names | None = None
    when: Text | None = None
    reason: Text | None = None


class RuleSection(Selection):
    effect: Effect
    reviewers: Names | None = None
    assurance: Literal["asserted", "verified"] | None = None
    expires: Duration | None = None
    approvals: Annotated[int, Field(ge=1, le=100)] | None = None
    reviewer_when: Text | None = None

    @model_validator(mode="after")
    def _only_ask_has_terms(self) -> Self:
        if self.effect != "ask" and (self.reviewers or self.assurance or self.expires):
            raise ValueError("`reviewers`, `assurance` and `expires` belong to a rule with `effect: ask`.")
        if self.effect != "ask" and (self.approvals or self.reviewer_when):
            raise ValueError("`approvals` and `reviewer_when` belong to a rule with `effect: ask`.")
        if self.reviewer_when and self.assurance == "asserted":
            raise ValueError("`reviewer_when` reads a verified token, so it cannot have `assurance: asserted`.")
        return self


class LimitSection(Selection):
    per: Literal["run", "subject", "agent", "workspace"]
    max: Annotated[Amount, WrapValidator(_or_expression)]  # Or the source of an expression.
    by: Text | None = None
    window: Duration | None = None
    measure: Literal["calls", "tokens", "cost", "seconds"] | None = None
    sum: Text | None = None

    @model_validator(mode="after")
    def _measures_one_thing(self) -> Self:
        if self.sum and self.measure:
            raise ValueError("a limit has `sum` or `measure`, not both.")
        if self.measure not in (None, "calls") and (self.tools or self.when):
            raise ValueError(f"a limit on {self.measure} covers whole runs, so it takes no `tools` or `when`.")
        if self.measure not in (None, "calls") and (self.by or isinstance(self.max, str)):
            raise ValueError(f"a limit on {self.measure} covers whole runs, so it takes no `by` or computed `max`.")
        return self


class FactSection(Section):
    id: Annotated[Name, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*$")]
    tools: Tools
    key: Text
    value: Text
    expires: Duration = timedelta(hours=24)


class VouchSection(Section):
    source: Literal["user"] | None = Field(None, alias="from")
    tools: Tools | None = None
    values: Text | None = None
    expires: Duration = timedelta(hours=24)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.tools) != bool(self.values) or bool(self.source) == bool(self.tools):
            raise ValueError("an entry has either `from: user`, or both `tools` and `values`.")
        return self


class ResultSection(Selection):
    mask: Annotated[list[Text], Field(min_length=1), BeforeValidator(_listed)] | None = None
    withhold: bool = False
    mark: Annotated[Name, Field(pattern=r"^[\w:.-]+$"), BeforeValidator(not_null)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _names_no_other_set(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(mask := given.get("mask"), str) and mask != "secrets":
            raise ValueError("`mask` is `secrets`, or a list of regular expressions in square brackets.")
        return given

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.mask or self.withhold or self.mark) or (self.mask and self.withhold):
            raise ValueError("a rule on results needs `mask`, `withhold: true` or `mark`, and not both of the first.")
        return self


class RetainSection(Section):
    tools: Tools
    lifetime: Duration = Field(alias="for")


class WarrantSection(Section):
    tools: Tools
    audience: Annotated[Name, AfterValidator(_one_audience), BeforeValidator(not_null)]


class RuleSetSection(Section):
    use: Literal["destructive-commands"]
    tools: Tools
    argument: Annotated[str, Field(pattern=r"^[\w-]+$")] = "command"
    effect: Literal["deny", "ask"] = "deny"
    without: list[Literal["recursive-delete", "disks", "system", "git-history", "infrastructure", "piped-script"]] = []


class PriceSection(Section):
    input: Amount
    output: Amount


class IssuerSection(Section):
    issuer: Text
    audience: Text
    jwks: Text
    claim: Text = "sub"
    prefix: str = ""


class IdentitySection(IssuerSection):
    scopes: Annotated[list[Annotated[str, Field(pattern=r"^[!#-+\--\[\]-~]+$")]], BeforeValidator(_listed)] = []


class PolicySection(Section):
    id: Name = "policy"
    version: Annotated[Text, Field(max_length=48)] = "1"
    default: Effect = "deny"
    reviewers: Names | None = None
    rules: Annotated[list[RuleSection], BeforeValidator(_none_if_blank)] = []
    limits: Annotated[list[LimitSection], BeforeValidator(_none_if_blank)] = []
    facts: Annotated[list[FactSection], BeforeValidator(_none_if_blank)] = []
    groups: dict[Pattern, Tools] = {}
    vouch: Annotated[list[VouchSection], BeforeValidator(_none_if_blank)] = []
    results: Annotated[list[ResultSection], BeforeValidator(_none_if_blank)] = []
    retain: Annotated[list[RetainSection], BeforeValidator(_none_if_blank)] = []
    warrants: Annotated[list[WarrantSection], BeforeValidator(_none_if_blank)] = []
    rule_sets: list[RuleSetSection] = []
    prices: dict[Pattern, PriceSection] = {}
    pins: Literal["off", "mcp", "all"] = "off"
    hosted_tools: Literal["record", "deny"] = "record"
    identity: IdentitySection | None = None
    subject_identity: IssuerSection | None = None
