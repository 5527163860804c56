"""Which calls a halt stops. The gate and the verifier both use this rule."""

from fnmatch import fnmatchcase

from msgspec import Struct

from spanseal.evidence.names import UNKNOWN_AGENT


class Halt(Struct, frozen=True, omit_defaults=True):
    """`proposed_action` of a decision that halts calls. Patterns that are left out match everything."""

    reason: str
    tools: tuple[str, ...] = ()
    agents: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()
    workspace: str | None = None
    until: str | None = None

    def is_over(self, now: str) -> bool:
        return self.until is not None and self.until <= now

    def scope(self) -> str:
        named = {"of": self.tools, "by": self.agents, "for": self.subjects}
        which = "".join(f" {word} {' or '.join(patterns)}" for word, patterns in named.items() if patterns)
        return f"all calls{which} in {f'the workspace {self.workspace}' if self.workspace else 'every workspace'}"

    def stops(self, now: str, workspace: str, tool: str, agent: str | None, subject: str | None) -> bool:
        """An agent or a subject that is not known could be the halted one."""
        named = ((self.tools, tool), (self.agents, None if agent == UNKNOWN_AGENT else agent), (self.subjects, subject))
        return (
            not self.is_over(now)
            and self.workspace in (None, workspace)
            and all(not name or not wanted or any(fnmatchcase(name, each) for each in wanted) for wanted, name in named)
        )
