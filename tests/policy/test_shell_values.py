"""The ways in which a shell line gives a variable a value. The lines are only read, never run."""

from itertools import product

import pytest

from spanseal import Call
from spanseal.policy.allowlists.shell import commands
from spanseal.policy.loader import load_policy
from spanseal.policy.own_files import names_own_file

# Each gives VALUE to the variable at USE.
WAYS = [
    *(
        f"{giving}; USE($a)"
        for giving in (
            *("a=VALUE", "a=$'VALUE'", "a=''\"VALUE\"$''", "b=; a='VALUE'$b", "a=; a+=$'VALUE'", "a=($'VALUE')"),
            *("export a=VALUE", "declare -r a=$'VALUE'", "export 'a=VALUE'", 'b=VALUE; declare "a=$b"'),
            *("builtin export a=VALUE", "read a <<< VALUE", "read -r b a <<< 'x VALUE'", "IFS=, read b a <<< x,VALUE"),
            *("b='x VALUE'; read c a <<< \"$b\"", "read -ra a <<< VALUE", "mapfile -t a <<< VALUE"),
            *("read a < <(echo VALUE)", "printf -v a %s VALUE", "printf -v a -- VALUE", "a=$(echo VALUE)"),
            *('a="$(printf %s VALUE)"', "a=`echo VALUE`", "a=$(cat <<E\nVALUE\nE\n)", "b=xVALUE; a=${b#x}"),
            *("b=VALUE.c.d; a=${b%%.c*}", "set -- VALUE; a=$1", "set -- x VALUE; shift; a=$1"),
        )
    ),
    *("read <<< VALUE; USE($REPLY)", 'set -- VALUE; USE("$@")', "set -e -- x VALUE; USE($2)", "USE(${a:-VALUE})"),
    *("sh -c 'USE($1)' _ VALUE", "env 'a=VALUE' sh -c 'USE($a)'", "USE($'VALUE')", "a=; USE(${a}VALUE)"),
    "set -- x VALUE; for a; do USE($a); done",
    "for a in $(echo x VALUE); do USE($a); done",
    "b=x,VALUE; IFS=,; for a in $b; do USE($a); done",
    "b=('x VALUE'); for a in ${b[@]}; do USE(\"$a\"); done",
    "printf '%s\\n' x VALUE | while read a; do USE($a); done",
    "while IFS= read -r a; do USE($a); done <<E\nx\nVALUE\nE",
]
TABLE = "\n".join(f"a{n} b{n} c{n}" for n in range(30))
MOVES = "\n".join(f"src/components/old/widget{n}.tsx src/features/widgets/widget{n}.tsx" for n in range(40))
HARMLESS = [
    "f=/etc/hosts; cat $f > ${f##*/}",
    "while read from to; do cp $from $to; done <<< '/etc/hosts here'",
    "echo 'main dev' | tr ' ' '\\n' | while read b; do git checkout $b; done",
    "printf '%s\\n' main dev | while read b; do git checkout \"$b\"; done",
    'a=(main dev); printf \'%s\\n\' "${a[@]}" | while read b; do git checkout "$b"; done',
    "while read b; do git checkout $b; done < <(git branch --format '%(refname)')",
    'IFS=, read -ra all <<< main,dev; for b in "${all[@]}"; do git checkout $b; done',
    "for pair in 'main x' 'dev y'; do set -- $pair; git checkout $1; done",
    "while IFS=, read title b; do git checkout $b; done <<< 'Mend it today,main'",
    "IFS=, read a b <<< c,d; all='main dev'; for b in $all; do git checkout $b; done",
    "bash build.sh a b /etc/hosts; cp a $1",
    'set -euo pipefail; git push origin $1 "$@"',
    "read -p 'Which -f?' b; git push origin $b",
    "f=$(echo /etc/hosts | sed 's,.*/,,'); cp a $f",
    "git branch | xargs -n1 sh -c 'git checkout $0'",
    "m=$'Drop -f\\n\\nIt is unsafe'; git commit -m \"$m\"",
    f"while read a b c; do d=$a/$b; echo $a $b $c $d; done <<E\n{TABLE}\nE",
    f"while read a b; do echo $a; mkdir -p ${{b%/*}}; git mv $a $b; git add $b; done <<E\n{MOVES}\nE",
    f"for row in {' '.join(map(repr, TABLE.splitlines()))}; do set -- $row; python run.py $1 $2 $3; done",
]


def written(way, program, value):
    before, _, rest = way.partition("USE(")
    return f"{before}{program} {rest.replace(')', '', 1)}".replace("VALUE", value)


@pytest.fixture
def rule(world):
    policy = load_policy(world.policy("default: allow\nrule_sets: [{use: destructive-commands, tools: [sh]}]"))
    return lambda line: policy.decide(Call("sh", {"command": line})).rule_id.removeprefix("destructive-commands/")


@pytest.mark.parametrize(
    ("program", "value", "expected"),
    [("git push", "-f", "git-history"), ("tee", "/etc/hosts", "system"), ("git checkout", "main", "default")],
)
def test_a_value_counts_however_the_line_gives_it(rule, program, value, expected):
    lines = [written(way, program, value) for way in WAYS if not (value == "-f" and "a=($" in way)]
    assert {line: found for line in lines if (found := rule(line)) != expected} == {}


def test_an_own_file_is_found_however_the_line_gives_its_name(tmp_path):
    lines = [written(way, "cat", "policy.yaml") for way in WAYS]
    own, cwd = [str(tmp_path / "policy.yaml")], str(tmp_path)
    assert [line for line in lines if not names_own_file({"command": line}, own, cwd=cwd)] == []


def test_escapes_and_text_of_several_words_are_read(rule):
    for line in ("a=$'\\x2df'; git push $a", "git push $'\\055f'", 'a="$(b) -f $(c)"; git push $a'):
        assert rule(line) == "git-history", line
    for giving in ("read -rd '' q <<E\nDROP\nTABLE a\nE", "printf -v q 'DROP %s a' TABLE", "q=$'DROP\\tTABLE a'"):
        assert rule(f'{giving}\npsql -c "$q"') == "infrastructure", giving


def test_a_loop_does_not_split_an_item_at_its_quoted_blanks(rule):
    for item in ('"DROP TABLE "$t', "'DROP TABLE '$t", "DROP\\ TABLE\\ $t"):
        assert rule(f'for q in {item}; do psql -c "$q"; done') == "infrastructure", item


TABLES = {
    "read": lambda rows: "while read a b; do use $a $b; done <<E\n" + "\n".join(rows) + "\nE",
    "a copy": lambda rows: "while read a b; do c=$b; use $a $c; done <<E\n" + "\n".join(rows) + "\nE",
    "set": lambda rows: f"for row in {' '.join(map(repr, rows))}; do set -- $row; use $1 $2; done",
    "shift": lambda rows: f"set -- {' '.join(rows)}; while use $1 $2; do shift 2; done",
}


@pytest.mark.parametrize("way", TABLES)
def test_each_row_of_a_table_is_listed_though_fields_repeat_or_are_missing(way):
    for rows in product(("a x", "a y", "b x", "c"), repeat=3):
        listed = {" ".join(found["args"]) for found in commands(TABLES[way](rows)) if found["name"] == "use"}
        assert {row for row in rows if " " in row} <= listed, rows
        if way in ("read", "a copy"):
            assert {row for row in listed if "$" not in row} == set(rows)


@pytest.mark.parametrize(
    ("body", "last"),
    [
        ("use $a $b ${c:-none}", "none"),
        ('[ -z "$c" ] && c=none; use $a $b $c', "none"),
        ("d=; d=$c.txt; use $a $b $d", "c7.txt"),
        ("if true; then d=x/$c; else d=y/$c; fi; use $a $b $d", "y/c7"),
        ("for e in x y; do d=$c.$e; use $a $b $d; done", "c7.y"),
    ],
)
def test_a_column_with_further_values_stays_in_its_table(body, last):
    table = "\n".join(f"a{n} b{n} c{n}" for n in range(40))
    listed = [found["args"] for found in commands(f"while read a b c; do {body}; done <<E\n{table}\nE")]
    assert ["a7", "b7", last] in listed
    assert not any("8" in args[-1] for args in listed if "a7" in args)


def test_input_that_read_has_taken_still_counts_for_other_programs(rule):
    for fed in ("$q", "'DROP TABLE a'"):
        assert rule(f"q='DROP TABLE a'; read a <<< {fed}; psql <<< {fed}") == "infrastructure"


def test_harmless_lines_with_values_pass(rule):
    assert {line: found for line in HARMLESS if (found := rule(line)) != "default"} == {}
