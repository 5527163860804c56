"""The commands in a shell line, found with tree-sitter's Bash grammar.

That grammar was made for editors, and in places it reads a line differently from Bash. So only the constructs
listed here are accepted, and each known difference is refused. The tests compare it with Bash.
"""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from spanseal.policy.allowlists.wrappers import Command, Word, inner_commands, inner_line

MAX_LINE_CHARACTERS = 100_000
MAX_NESTED_LINES = 8

_BASH = Language(tree_sitter_bash.language())
_STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command", "redirected_statement"),
    *("if_statement", "elif_clause", "else_clause", "while_statement", "for_statement", "do_group"),
    *("command", "command_name", "declaration_command", "unset_command", "variable_assignments"),
    *("variable_assignment", "file_redirect", "herestring_redirect", "heredoc_redirect", "file_descriptor"),
    *("heredoc_start", "heredoc_body", "heredoc_end", "comment"),
}
_SUBSTITUTIONS = {"command_substitution", "process_substitution"}
_EXPANSIONS = {"simple_expansion", "expansion", "ansi_c_string", *_SUBSTITUTIONS}
_WORDS = {"word", "number", "string", "raw_string", "concatenation", *_EXPANSIONS}
_KNOWN = {*_STRUCTURE, *_WORDS, "string_content", "variable_name", "special_variable_name"}
# Blanks that only the grammar takes for blanks, and a line continuation that would join two pieces of a word.
_MISREAD = re.compile(r"[^\S \t\n]|[\x00-\x08\x0e-\x1f\x7f\ufeff]|(?<![^\\\n] )\\\n")
_BETWEEN_WORDS = re.compile(rb"([ \t\n]|\\\n)*")
_ESCAPED = re.compile(r"\\.", re.DOTALL)
# The grammar reads `[ ... ]` as an expression, and Bash as a command. They agree where it holds only plain words.
_PLAIN_TEST = re.compile(r'\[( +([\w./-]+|!|!?=|"([\w./ -]|\$\w)*"))+ +\]', re.ASCII)
_RESERVED = {
    *("coproc", "function", "select", "case", "!", "{", "}", "[["),
    *("if", "then", "elif", "else", "while", "until", "do"),
}


def programs(line: str) -> list[str]:
    """Each program as it was typed. Setting a variable is listed as `NAME=`, and a file redirection as `>` or `<`."""
    return list(dict.fromkeys(command[0].text for command in _parse(line)))


def commands(line: str) -> list[dict[str, Any]]:
    """The same, each with `name` (without its folder) and `args`. An expansion stays as it was typed."""
    return [
        {"program": program.text, "name": program.text.rpartition("/")[2], "args": [word.text for word in args]}
        for program, *args in _parse(line)
    ]


@lru_cache(maxsize=4)  # Several rules read the same line.
def _parse(line: str, depth: int = 0) -> list[Command]:
    if len(line) > MAX_LINE_CHARACTERS or depth > MAX_NESTED_LINES or _MISREAD.search(line):
        raise ValueError("The line is too long, or could be misread.")
    source = line.encode()
    root = Parser(_BASH).parse(source).root_node
    if root.has_error or source[: root.start_byte].strip() or source[root.end_byte :].strip():
        raise ValueError("The line cannot be parsed.")
    found: list[Command] = []
    pending = list(_walk(root, source))
    while pending:
        command = pending.pop(0)
        if not command[0].literal or command[0].text in _RESERVED or "\n" in command[0].text:
            raise ValueError("The program is known only when the line runs.")
        found.append(command)
        pending[:0] = inner_commands(command)
        if (script := inner_line(command)) is not None:
            found += _parse(script, depth + 1)
    return found


def _walk(node: Node, source: bytes) -> Iterator[Command]:
    if node.type == "test_command" and _PLAIN_TEST.fullmatch(_text(node)):
        yield tuple(Word(word, "$" not in word) for word in shlex.split(_text(node)))
        return
    if not _is_read_as_bash_does(node, source):
        raise ValueError("The line uses syntax that is not checked.")
    match node.type:
        case "command":
            name = node.child_by_field_name("name")
            words = [*(name.children if name else ()), *node.children_by_field_name("argument")]
            yield tuple(map(_word, words))
        case "declaration_command" | "unset_command":
            yield (Word(_text(node.children[0])), *(Word(_text(child), False) for child in node.children[1:]))
        case "variable_assignment" | "for_statement":
            yield (Word(f"{_text(node.named_children[0])}="),)
        case "file_redirect":
            yield from _redirection(node)
    for child in node.children:
        yield from _walk(child, source)


def _redirection(node: Node) -> Iterator[Command]:
    operator = next(child.type for child in node.children if not child.is_named)
    targets = [_word(child) for child in node.children_by_field_name("destination")]
    if len(targets) != 1:  # The grammar takes arguments after a redirection for more targets.
        raise ValueError("The redirection cannot be read.")
    target = targets[0]
    if not (target.literal and (target.text == "/dev/null" or (operator in (">&", "<&") and target.text.isdigit()))):
        yield (Word("<" if operator == "<" else ">"), target)


def _is_read_as_bash_does(node: Node, source: bytes) -> bool:
    text, following = _text(node), source[node.end_byte : node.end_byte + 1]
    match node.type:
        case "$":
            holder = node.parent.type if node.parent else None
            return text.lstrip(" ") == "$" and (holder == "simple_expansion" or (holder, following) == ("string", b'"'))
        case "!" | "{" if node.parent and node.parent.type != "expansion":
            return following.isspace()
        case _ if not node.is_named:
            return node.type not in ("((", "``", "$`", "<<-", "select") and text == node.type
        case "word":
            return not re.search(r"[\s`$\"'()<>|&;\\]", _ESCAPED.sub("", text))
        case "string_content":
            return not re.search(r'`|\$[({\[]|"', _ESCAPED.sub("", text))
        case "file_descriptor":
            return text.isascii() and text.isdigit()
        case "comment":
            return _starts_a_word(node, source) and "\n" not in text
        case "expansion" | "simple_expansion":
            return bool(re.fullmatch(r" *\$(\w+|[?@*#!$]|\{\w+\})", text))
        case "ansi_c_string":
            return "\\'" not in text and "\\\\" not in text
        case "heredoc_redirect":
            return _is_plain_heredoc(node, source)
        case "command_substitution" if text.startswith("`") and re.search("[\\\\`#'\"]", text[1:-1]):
            return False
        case "command" | "declaration_command" | "unset_command" | "file_redirect" | "herestring_redirect":
            return _has_plain_gaps(node, source, one_line=True)
        case "redirected_statement" | "variable_assignment" | "variable_assignments":
            return _has_plain_gaps(node, source, one_line=True)
        case "string":
            return True
    return node.type in _KNOWN and _has_plain_gaps(node, source, one_line=False)


def _has_plain_gaps(node: Node, source: bytes, one_line: bool) -> bool:
    """Whether the grammar skipped nothing but blanks between the node's children, and split no word."""
    for before, after in zip(node.children, node.children[1:], strict=False):
        gap = source[before.end_byte : after.start_byte]
        if not _BETWEEN_WORDS.fullmatch(gap) or (one_line and b"\n" in gap.replace(b"\\\n", b"")):
            return False
        joined = node.type in ("concatenation", "variable_assignment")
        both_named = before.is_named and after.is_named
        if (gap and joined) or (not gap and not joined and both_named and not after.type.endswith("_redirect")):
            return False
    return True


def _starts_a_word(node: Node, source: bytes) -> bool:
    return bool(re.search(rb"(^|(?<!\\)[ \t\n;])\Z", source[max(node.start_byte - 2, 0) : node.start_byte]))


def _is_plain_heredoc(node: Node, source: bytes) -> bool:
    """One whose text holds nothing for the shell to run, and that ends where Bash would end it."""
    parts = {child.type: child for child in node.children}
    start, end = parts.get("heredoc_start"), parts.get("heredoc_end")
    marker = re.fullmatch(r"(['\"]?)(\w+)\1", _text(start)) if start else None
    if not (start and end and marker) or node.child_by_field_name("argument"):
        return False
    first_line, _, rest = source[start.end_byte :].decode().partition("\n")
    body, found, _ = f"\n{rest}\n".partition(f"\n{marker[2]}\n")
    expected_end = start.end_byte + len(f"{first_line}{body}\n{marker[2]}".encode())
    plain_first_line = not re.search(r"<<|[\\'\"`(#]|[|&]\s*$", first_line)
    return bool(
        found and plain_first_line and end.end_byte == expected_end and (marker[1] or not set(body) & set("$`\\"))
    )


def _word(node: Node) -> Word:
    text, parts = _text(node), node.children if node.type == "concatenation" else [node]
    inner = [*parts, *(child for part in parts if part.type == "string" for child in part.children)]
    if any(part.type in _EXPANSIONS for part in inner):
        return Word(text.replace('"', ""), literal=False)
    unquoted = "".join(_ESCAPED.sub("", _text(part)) for part in parts if part.type == "word")
    (value,) = shlex.split(text)
    exact = not any(part.type == "string" and re.search(r"\\[$`\n]", _text(part)) for part in parts)
    return Word(value, literal=exact and not re.search(r"[*?\[]|\{.+\}", unquoted))


def _text(node: Node) -> str:
    return (node.text or b"").decode()
