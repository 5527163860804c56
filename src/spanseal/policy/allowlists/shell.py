"""What a shell line, or a list of words, would run."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tree_sitter import Node

from spanseal.policy.allowlists import grammar
from spanseal.policy.allowlists.previews import is_preview, operands_of
from spanseal.policy.allowlists.runners import delegated
from spanseal.policy.allowlists.setters import BETWEEN_ITEMS, printed
from spanseal.policy.allowlists.values import Values
from spanseal.policy.allowlists.wrappers import Command, Unreadable, Word, inner_commands, inner_line, name_of

MAX_LINE_CHARACTERS = 100_000
MAX_NESTED_PROGRAMS = 16
# A wrapper's words are also those of the program inside it, and all of a pipeline share one input.
MAX_READINGS_PER_CHARACTER = 64
SPARE_CHARACTERS = 250_000  # On top of those, since a short loop can have many turns.

_RESERVED = {
    *("coproc", "function", "select", "case", "!", "{", "}", "[["),
    *("if", "then", "elif", "else", "while", "until", "do"),
}
_PRINTERS = ("echo", "printf", "yes")


class Found(NamedTuple):
    command: Command
    input: str  # The text that the line itself spells out for its standard input.
    piped: bool  # Whether a pipe or a redirection gives it any input.
    runner: str  # The program that runs it somewhere else, if any.


class Reading(NamedTuple):
    found: list[Found]
    variables: list[str]
    values: list[Word]  # What variables are set to.


def programs(line: str | list[str]) -> list[str]:
    """Each program as it was typed. Setting a variable is listed as `NAME=`, and a file redirection as `>` or `<`."""
    return list(dict.fromkeys(each.command[0].text for each in read(line).found))


def commands(line: str | list[str]) -> list[dict[str, Any]]:
    """docs/coding-agents.md has the fields. An expansion stays as it was typed, and its known values follow."""
    listed = []
    for command, fed, piped, runner in read(line).found:
        name, (program, *args) = name_of(command), (word.text for word in command)
        about = {"input": fed, "piped": piped, "runner": runner, "preview": is_preview(name, args)}
        listed.append({"program": program, "name": name, "args": args, "operands": operands_of(name, args)} | about)
    return listed


def variables(line: str | list[str]) -> list[str]:
    """The names of the variables that the line expands."""
    return list(dict.fromkeys(read(line).variables))


def read(line: str | Sequence[object]) -> Reading:
    """Raises `Unreadable`. A list holds a program and its arguments, which no shell reads first."""
    if not isinstance(line, str) and not (line and all(isinstance(word, str) for word in line)):
        raise Unreadable("no words, or a word that is not text")
    reading = _read_once(line if isinstance(line, str) else tuple(line))
    if isinstance(reading, str):
        raise Unreadable(reading)
    return reading


@lru_cache(maxsize=4)  # Several rules read the same line.
def _read_once(line: str | tuple[str, ...]) -> Reading | str:
    text = line if isinstance(line, str) else " ".join(line)
    if (size := len(text)) > MAX_LINE_CHARACTERS:
        return f"more than {MAX_LINE_CHARACTERS:,} characters"
    if re.search("[\ud800-\udfff]", text):
        return "half a surrogate pair"
    if not isinstance(line, str) and re.search(r"\s", line[0]):
        return "a space in its first word, so that it could be a list of lines"
    reader = _Reader(size * MAX_READINGS_PER_CHARACTER + SPARE_CHARACTERS)
    try:
        reader.run(line if isinstance(line, str) else tuple(map(Word, line)), _Place([]))
        if reader.reading.variables:
            reader.run_with_values()
    except Unreadable as error:
        return str(error)
    except RecursionError:
        return "too many long chains inside one another"
    return reader.reading


class _Place(NamedTuple):
    """Where in a line a command stands."""

    output: list[str]  # Gathers the text that is passed on to the rest of its pipeline.
    input: str = ""
    piped: bool = False
    runner: str = ""
    depth: int = 0
    exact: str = ""  # The input, if no program can have changed it on the way.

    def inside(self) -> "_Place":
        if self.depth == MAX_NESTED_PROGRAMS:
            raise Unreadable(f"more than {MAX_NESTED_PROGRAMS} programs or substitutions inside one another")
        return self._replace(depth=self.depth + 1)


class _Reader:
    """Follows programs into those that they start. Its budget keeps the work in proportion to the line."""

    def __init__(self, budget: int) -> None:
        self.reading = Reading([], [], [])
        self._budget = budget
        self._is_second_reading = False
        self.values = Values(self.spend)

    def spend(self, characters: int) -> None:
        self._budget -= characters
        if self._budget < 0:
            raise Unreadable("too many programs that share the same words or input")

    def run_with_values(self) -> None:
        """Reads each command again with the values that the line spells out, so that no variable hides its words."""
        self._is_second_reading = True
        for command, fed, piped, runner in list(self.reading.found):
            # A loop's table is listed with the command as it was typed, and not again for each of its rows.
            for filled, given in self.values.put_into(command, "" if fed in self.values.tables else fed):
                self.run(filled, _Place([], given, piped, runner))

    def run(self, what: str | Command, place: _Place) -> None:
        if isinstance(what, str):
            self.spend(len(what))
            _Line(self, what).walk(place)
            return
        program, name = what[0], name_of(what)
        if not program.literal or program.text in _RESERVED or "\n" in program.text:
            raise Unreadable("a program whose name is computed, or is a keyword")
        # `[ -v NAME ]` runs a substitution in NAME, even a quoted one.
        if program.text == "[" and any(re.search(r"\$\(|`", word.text) for word in what):
            raise Unreadable("a substitution inside `[ ]`")
        self.spend(len(place.input) + sum(len(word.text) + 1 for word in what))
        self.reading.found.append(Found(what, place.input, place.piped, place.runner))
        if name in _PRINTERS:
            place.output.append(re.sub(r"\\[nrt]", "\n", " ".join(word.text for word in what[1:])))
        if not self._is_second_reading:
            self.values.take_from(what, place.exact)
        if (script := inner_line(what)) is not None:
            self.run(script, place.inside())
        for inner in inner_commands(what):
            self.run(inner, place.inside())
        if elsewhere := delegated(what, place.input):
            fed = "" if elsewhere is place.input else place.input
            self.run(elsewhere, place.inside()._replace(runner=name, input=fed))


class _Line:
    def __init__(self, reader: _Reader, line: str) -> None:
        self._reader = reader
        self._source = line.encode()
        self._root, heredocs = grammar.checked_tree(self._source)
        self._heredocs = {each.start: each.text.decode()[1:] for each in heredocs}
        self._redirected: dict[int, list[Node]] = {}  # The redirections of each statement, by its id.
        for each in heredocs:
            reader.reading.variables.extend(grammar.expanded_in(each.text.decode()) if each.expanded else ())

    def walk(self, place: _Place, node: Node | None = None) -> None:
        node, source, reading = node or self._root, self._source, self._reader.reading
        redirects = [child for child in node.named_children if child.type.endswith("_redirect")]
        if node.type == "redirected_statement":
            self._redirected.setdefault(_redirected(node).id, []).extend(redirects)
        elif inputs := [each for each in (*redirects, *self._redirected.pop(node.id, ())) if _is_input(each)]:
            given = "\n".join(filter(None, map(self._given, inputs)))
            place.output.extend([given] if given else [])
            place = place._replace(input=given or place.input, piped=True, exact=self._exact(inputs[-1]))
        blanks = self._reader.values.blanks
        for child in node.named_children if node.type == "command" else ():
            if source.startswith(b"IFS=", child.start_byte) and child.type == "variable_assignment":
                self._assign(child)
        for command in self._commands(node):
            self._reader.run(command, place)
        if node.type in grammar.SUBSTITUTIONS:
            place = place.inside()
        elif node.type in ("variable_assignment", "for_statement"):
            self._assign(node)
        elif node.type in ("expansion", "simple_expansion"):
            reading.variables.extend(grammar.expanded_in(grammar.typed(node, source)))
            return
        elif node.type == "word" and source.startswith(b"~", node.start_byte):
            reading.variables.append("HOME")
        for child in node.named_children:
            if node.type == "pipeline":
                stage = place._replace(output=[])
                self.walk(stage, child)
                place.output.extend(stage.output)
                place = place._replace(piped=True, exact=self._exact(child))
                if stage.output:
                    place = place._replace(input="\n".join(filter(None, (place.input, *stage.output))))
                    self._reader.spend(len(place.input))
            else:
                self.walk(place, child)
        if node.type == "command":  # `IFS=, read` holds for that command alone.
            self._reader.values.blanks = blanks

    def _assign(self, node: Node) -> None:
        name = grammar.typed(node.named_children[0], self._source)
        before = f"${{{name}}}" if node.children[1].type == "+=" else ""
        in_turn, values = node.type == "for_statement", node.children_by_field_name("value")
        if not values:  # As in `a=` and `for a; do`.
            self._reader.values.assign(name, Word("$@" if in_turn else "", not in_turn), in_turn=in_turn)
        for value in values:
            is_array = value.type == "array"
            items = [each for each in value.children if each.type in grammar.WORDS] if is_array else [value]
            words = [self._value(each) for each in items]
            self._reader.reading.values.extend(words)
            text = before + BETWEEN_ITEMS * bool(before and is_array) + BETWEEN_ITEMS.join(word.text for word in words)
            whole = Word(text, not before and all(word.literal for word in words)) if is_array or before else words[0]
            self._reader.values.assign(name, whole, in_turn=in_turn)

    def _value(self, node: Node) -> Word:
        word = grammar.word(node, self._source)
        inner = node.named_children[0] if node.type == "string" and node.named_child_count == 1 else node
        return word._replace(text=self._exact(inner) or word.text) if inner.type == "command_substitution" else word

    def _exact(self, node: Node) -> str:
        """The text that a redirection gives, or that a lone `echo`, `printf` or `cat` prints. Empty if unknown."""
        parts = node.named_children
        if node.type.endswith("_redirect"):
            is_program = bool(parts) and parts[-1].type == "process_substitution"
            return self._exact(parts[-1]) if is_program else self._given(node)
        if node.type in grammar.SUBSTITUTIONS and len(parts) == 1:
            return self._exact(parts[0])
        if len(parts) == 2 and grammar.typed(parts[0], self._source) == "cat" and parts[1].type.endswith("_redirect"):
            return self._exact(parts[1]).rstrip("\n")
        return printed(next(self._commands(node)), self._reader.spend) if node.type == "command" else ""

    def _given(self, redirect: Node) -> str:
        """The text of a here-document or a here-string, or the commands of a `< <(...)`."""
        if redirect.type == "herestring_redirect":
            return grammar.word(redirect.named_children[-1], self._source).text
        operator, target = _operator(redirect), redirect.child_by_field_name("destination")
        if target and target.type == "process_substitution":
            return grammar.typed(target, self._source)
        return self._heredocs.get(operator.start_byte, "")

    def _commands(self, node: Node) -> Iterator[Command]:
        source = self._source
        match node.type:
            case "command":
                name = node.child_by_field_name("name")
                words = [*(name.children if name else ()), *node.children_by_field_name("argument")]
                yield tuple(grammar.word(word, source) for word in words)
            case "declaration_command" | "unset_command":
                keyword, *rest = node.children
                given = (
                    grammar.word(each, source)
                    if each.type in grammar.WORDS
                    else Word(grammar.typed(each, source), False)
                    for each in rest
                )
                yield (Word(keyword.type), *given)
            case "variable_assignment" | "for_statement":
                yield (Word(f"{grammar.typed(node.named_children[0], source)}="),)
            case "file_redirect":
                yield from _redirection(node, source)


def _redirected(node: Node) -> Node:
    """The grammar gives a redirection to the whole list or pipeline before it, and Bash to the last command."""
    while node.type in ("redirected_statement", "list", "pipeline", "negated_command"):
        node = node.named_children[0 if node.type == "redirected_statement" else -1]
    return node


def _is_input(redirect: Node) -> bool:
    return _operator(redirect).type in ("<", "<<<")


def _operator(redirect: Node) -> Node:
    return next(child for child in redirect.children if not child.is_named)


def _redirection(node: Node, source: bytes) -> Iterator[Command]:
    operator, targets = _operator(node), node.children_by_field_name("destination")
    closes = operator.type in (">&-", "<&-")
    if len(targets) != (0 if closes else 1):  # The grammar takes arguments after a redirection for more targets.
        raise Unreadable("an argument after a redirection")
    if closes or source.startswith(b"<<", operator.start_byte):
        return
    target, copies = grammar.word(targets[0], source), operator.type in (">&", "<&")
    if not (target.literal and (target.text == "/dev/null" or (copies and target.text.isdigit()))):
        yield (Word("<" if operator.type == "<" else ">"), target)
