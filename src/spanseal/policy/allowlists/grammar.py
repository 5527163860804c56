"""The structure of a shell line, from tree-sitter's Bash grammar.

That grammar was made for editors, and in places it reads a line differently from Bash. So only the constructs
listed here are accepted, and each known difference is hidden from it or refused. The tests compare it with Bash.
"""

import re

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from spanseal.policy.allowlists.disguise import Heredoc, disguised
from spanseal.policy.allowlists.wrappers import Unreadable, Word

MAX_QUOTED_HEREDOCS = 16  # Each costs another parse.
MAX_TREE_LEVELS = 400  # Each `&&` or `||` of a chain is one.

_BASH = Language(tree_sitter_bash.language())
_STRUCTURE = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command", "redirected_statement"),
    *("if_statement", "elif_clause", "else_clause", "while_statement", "for_statement", "do_group"),
    *("command", "command_name", "declaration_command", "unset_command", "variable_assignments"),
    *("variable_assignment", "file_redirect", "herestring_redirect", "file_descriptor", "comment"),
}
SUBSTITUTIONS = {"command_substitution", "process_substitution"}
_EXPANSIONS = {"simple_expansion", "expansion", "ansi_c_string", *SUBSTITUTIONS}
WORDS = {"word", "number", "string", "raw_string", "concatenation", *_EXPANSIONS}
_KNOWN = {*_STRUCTURE, *WORDS, "string_content", "variable_name", "special_variable_name"}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
# Blanks that only the grammar takes for blanks, and a line continuation that would join two pieces of a word.
_MISREAD = re.compile(r"[^\S \t\n]|\ufeff|(?<![^\\\n] )\\\n")
_BETWEEN_WORDS = re.compile(rb"([ \t\n]|\\\n)*")
_ESCAPED = re.compile(r"\\.", re.DOTALL)
# These run nothing and set nothing: $a, ${a}, ${#a}, ${a[@]}, ${a[0]}, ${a:-plain} and ${a%plain}.
_PLAIN_VARIABLE = r"\$(\w+|[?@*#!$]|\{#?\w+(\[([@*]|[0-9]+)\])?\}|\{\w+(:?[-+?]|%%?|##?)[\w./*:-]*\})"
# An index is arithmetic, which can run programs, and a lone `[` is disguised as `%`. No rule would see the option.
_INDEX_OR_OPTION = re.compile(r"""[\[%]|[\\'"$]*-""")
_CONSTRUCTS = {
    "function_definition": "a function",
    "case_statement": "a `case` statement",
    "test_command": "a test in `[[ ]]`",
    "brace_expression": "a range such as `{1..3}`",
    "expansion": "a `${...}` that is not a plain variable or default",
    "command_substitution": "quotes or escapes inside backticks",
    "ansi_c_string": "an escaped quote or backslash inside `$'...'`",
    "array": "an assignment to an array's index, or an option among its items",
    "subscript": "an assignment to an array's index",
    "select": "a `select` menu",
    "comment": "a `#` that may or may not start a comment",
    **dict.fromkeys(("arithmetic_expansion", "c_style_for_statement", "(("), "arithmetic"),
    **dict.fromkeys(("$", "simple_expansion", "translated_string"), "a `$` that may or may not start a variable"),
    "heredoc_redirect": "a here-document with an unusual marker, without its last line, or beside another",
}
_C_ESCAPE = re.compile(r"\\(?:([0-7]{1,3})|(x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8})|.)")
_C_LETTERS = {"\\n": "\n", "\\t": "\t", "\\r": "\r", '\\"': '"'}
_QUOTING = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*+)"|\\(.)""", re.DOTALL)


def checked_tree(source: bytes) -> tuple[Node, list[Heredoc]]:
    """Raises `Unreadable` unless the grammar has read all of the line as Bash does."""
    if _CONTROL.search(source.decode()):
        raise Unreadable("a control character")
    root, shown, heredocs = _tree(source)
    pending = [(root, "", 0)]
    while pending:
        node, holder, level = pending.pop()
        if level > MAX_TREE_LEVELS:
            raise Unreadable(f"more than {MAX_TREE_LEVELS} commands in one chain, or brackets inside one another")
        if not _is_read_as_bash_does(node, holder, shown):
            raise Unreadable(_CONSTRUCTS.get(node.type, "a word or an operator that could be read in two ways"))
        if node.type != "expansion":
            pending += [(child, node.type, level + 1) for child in reversed(node.children)]
    return root, heredocs


def expanded_in(text: str) -> list[str]:
    """The variables in text that the shell expands, and in which quotes mean nothing."""
    uses = (use[1] for use in re.finditer(rf"\\.|{_PLAIN_VARIABLE}", text) if use[1])
    return [re.split(r"\W", use.lstrip("{#"))[0] or use for use in uses]


def _tree(source: bytes) -> tuple[Node, bytes, list[Heredoc]]:
    """The line's structure, the disguised line that the grammar saw, and what was hidden as here-documents."""
    quoted: set[int] = set()
    while len(quoted) <= MAX_QUOTED_HEREDOCS:
        shown, heredocs = disguised(source, quoted)
        root = Parser(_BASH).parse(shown).root_node
        if misplaced := next((each for each in heredocs if not _is_heredoc(each, root, source)), None):
            quoted.add(misplaced.start)
        elif _MISREAD.search(shown.decode()):
            raise Unreadable("a carriage return, an unusual space or a line break inside a word")
        elif root.has_error or shown[: root.start_byte].strip() or shown[root.end_byte :].strip():
            raise Unreadable("an unclosed quote, bracket or here-document, or other broken syntax")
        else:
            return root, shown, heredocs
    raise Unreadable(f"more than {MAX_QUOTED_HEREDOCS} here-documents inside quotes")


def _is_heredoc(heredoc: Heredoc, root: Node, source: bytes) -> bool:
    """Whether its `<<` is an operator. If so, its text must start and end where Bash has it, and run nothing."""
    operator = root.descendant_for_byte_range(heredoc.start, heredoc.start + 1)
    if not operator or operator.type != "<":
        return False
    holder = _word_around(root, operator)
    same_level = holder == _word_around(root, root.descendant_for_byte_range(heredoc.newline, heredoc.newline + 1))
    if not same_level or source[: heredoc.newline].endswith(b"\\"):
        raise Unreadable("a here-document whose command goes on past the end of its line")
    if holder and (_text(holder).startswith("`") or re.search(rb"\n\t*%s.*\)" % heredoc.marker, heredoc.text)):
        raise Unreadable("a here-document that may end early inside a substitution")
    active = re.sub(rf"\\.|{_PLAIN_VARIABLE}", "", heredoc.text.decode()) if heredoc.expanded else ""
    if re.search(r"`|\$[({\[]|\\\n", active):
        raise Unreadable("a substitution or a continued line in a here-document whose marker is not in quotes")
    return True


def _word_around(root: Node, node: Node | None) -> Node | None:
    """From the root down, as each `parent` is a search from there."""
    innermost = None
    step: Node | None = root
    while node and step:
        innermost = step if step.type in WORDS else innermost
        step = None if step == node else step.child_with_descendant(node)
    return innermost


def _is_read_as_bash_does(node: Node, holder: str, source: bytes) -> bool:
    text = "" if node.type in ("list", "pipeline", "redirected_statement") else _text(node)  # These nest deeply.
    following = source[node.end_byte : node.end_byte + 1]
    match node.type:
        case "$":
            return text.lstrip(" ") == "$" and (holder == "simple_expansion" or (holder, following) == ("string", b'"'))
        case "!" | "{":
            return following.isspace()
        case _ if not node.is_named:
            return node.type not in ("((", "``", "$`", "select") and text == node.type
        case "word":
            return not re.search(r"[\s`$\"'()<>|&;\\]", _ESCAPED.sub("", text))
        case "string_content":
            return not re.search(r'`|\$[({\[]|"', _ESCAPED.sub("", text))
        case "file_descriptor":
            return text.isascii() and text.isdigit()
        case "comment":
            return _starts_a_word(node, source) and "\n" not in text
        case "expansion" | "simple_expansion":
            return bool(re.fullmatch(f" *{_PLAIN_VARIABLE}", text))
        case "ansi_c_string":
            return "\\'" not in text and "\\\\" not in text
        case "command_substitution" if text.startswith("`") and re.search("[\\\\`#'\"]", text[1:-1]):
            return False
        case "command" | "declaration_command" | "unset_command" | "file_redirect" | "herestring_redirect":
            return _has_plain_gaps(node, source, one_line=True)
        case "redirected_statement" | "variable_assignment" | "variable_assignments":
            return _has_plain_gaps(node, source, one_line=True)
        case "array":
            hides_something = any(_INDEX_OR_OPTION.match(_text(each)) for each in node.children)
            return not hides_something and _has_plain_gaps(node, source, one_line=False)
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


def word(node: Node, source: bytes) -> Word:
    text, parts = typed(node, source), node.children if node.type == "concatenation" else [node]
    inner = [*parts, *(child for part in parts if part.type == "string" for child in part.children)]
    if any(part.type in _EXPANSIONS for part in inner):
        bare = [part for part in parts if part.type in _EXPANSIONS and part.type != "ansi_c_string"]
        splits = bool(bare) and text.count(" ") == sum(typed(part, source).count(" ") for part in bare)
        text = "".join(_unquoted(part.type, typed(part, source)) for part in parts)
        return Word(text, literal=False, quoted=not (bare or "[@]" in text or "$@" in text), splits=splits)
    unquoted = "".join(_ESCAPED.sub("", typed(part, source)) for part in parts if part.type == "word")
    value = _QUOTING.sub(lambda part: part[1] or part[3] or re.sub(r'\\(["\\])', r"\1", part[2] or ""), text)
    exact = not any(part.type == "string" and re.search(r"\\[$`\n]", _text(part)) for part in parts)
    literal = text == "[" or (exact and not re.search(r"[*?\[]|^[^{]*\{.+\}", unquoted))
    return Word(value, literal, assigns=bool(re.match(r"\w+=", text)))


def _unquoted(kind: str, text: str) -> str:
    """One part of a word that holds an expansion."""
    if kind == "ansi_c_string":
        return _C_ESCAPE.sub(_character, text[2:-1])
    if kind == "raw_string":
        return text[1:-1]
    return _ESCAPED.sub(lambda escape: escape[0][1], text) if kind == "word" else text.replace('"', "")


def _character(escape: re.Match[str]) -> str:
    """Any but a plain ASCII one stays an expansion."""
    code = int(escape[1], 8) if escape[1] else int(escape[2][1:], 16) if escape[2] else 0
    return chr(code) if 32 <= code < 127 or code in (9, 10) else _C_LETTERS.get(escape[0], f"$'{escape[0]}'")


def typed(node: Node, source: bytes) -> str:
    return source[node.start_byte : node.end_byte].decode()


def _text(node: Node) -> str:
    return (node.text or b"").decode()
