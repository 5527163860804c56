"""Shell rules go by what a command does, however it is spelt, and their work grows with the line alone."""

import pytest

from spanseal import Call
from spanseal.policy.allowlists import shell
from spanseal.policy.loader import load_policy

from support.plain import denial

RULES = "default: allow\nrule_sets: [{use: destructive-commands, tools: [sh]}]"
POLICY = load_policy("policy.yaml", RULES.encode())


def rule_for(line):
    ruling = POLICY.decide(Call("sh", {"command": line}))
    assert "could not be evaluated" not in ruling.reason or ruling.rule_id.endswith("cannot-read")
    return ruling.rule_id.removeprefix("destructive-commands/") if ruling.effect == "deny" else None


@pytest.mark.parametrize(
    ("words", "rule"),
    [
        (["git", "status"], None),
        (["bash", "-lc", "ls -l"], None),
        (["echo", "a; rm -r b", "$(rm -r c)", "|", "sh", "it's"], None),
        (["apply_patch", "*** Begin Patch\r\n\x1b"], None),
        (["bash", "-lc", "rm -r build"], "recursive-delete"),
        (["env", "A=1", "/bin/rm", "-rf", "a b"], "recursive-delete"),
        (["git", "push", "--force"], "git-history"),
        (["ls -l", "rm -r build"], "cannot-read"),
        (["rm", 1], "cannot-read"),
        ([], "cannot-read"),
    ],
)
def test_a_list_is_judged_as_words(words, rule):
    assert rule_for(words) == rule


def test_a_list_of_words_passes_an_allowlist_at_the_gate(world):
    bridge = world.bridge("rules: [{id: r, effect: allow, when: \"programs(args.command) == ['ls']\"}]")
    assert [denial(bridge, "sh", command=words) is None for words in (["ls", "-l"], ("ls",), ["id"])] == [
        True,
        True,
        False,
    ]


CLIENTS = ["psql shop", "mysql", "sqlite3 a.db", "docker exec -i db psql", "ssh db psql", "sh -c 'psql shop'"]
FEEDS = [
    "echo '{sql}' | {client}",
    "echo {sql} | tee log | {client} | cat",
    "printf 'begin;\\n{sql};\\n' | {client} 2>&1",
    "cd a && (echo begin; echo '{sql}') | {client}",
    "{client} <<'SQL'\n{sql};\nSQL",
    "cd a && {client} <<SQL | cat\n{sql};\nSQL",
    "cat <<SQL | {client}\n{sql};\nSQL",
    "{client} <<< '{sql}'",
    "{client} < <(echo '{sql}')",
]


@pytest.mark.parametrize("feed", FEEDS)
def test_sql_on_standard_input_is_judged_like_sql_in_an_argument(feed):
    for client in CLIENTS:
        assert rule_for(feed.format(sql="DROP TABLE t", client=client)) == "infrastructure", client
        assert rule_for(feed.format(sql="select 1", client=client)) is None, client


RUNNERS = [
    *("docker exec db", "docker -H unix:///a exec -it -u root -e A=$B db", "docker container exec --workdir /a $ID"),
    *("docker run --rm -v $PWD:/w --name x image", "docker compose -f a.yml exec -T db", "podman run -dp 80:80 image"),
    *(
        "docker-compose run --rm web",
        "kubectl exec -it pod -c app --",
        "kubectl -n a exec pod --",
        "ssh -p 22 -tt host",
    ),
    *("uv run", "uv run --frozen --with a -p 3.12", "uv --directory a run --", "uv tool run --from a", "uvx"),
    *("poetry run", "pipenv run", "conda run -n a", "npx -y", "pnpm exec", "bundle exec", "watch -n 1", "flock a.lock"),
    *("chroot /a", "strace -f -o log", "timeout 5 uv run env A=1", "ssh host docker exec db"),
]


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_command_is_judged_behind_a_runner(runner):
    lines = ("rm -r out", "git reset --hard", "psql -c TRUNCATE", "ls -r", "grep -r rm")
    assert [rule_for(f"{runner} {line}") for line in lines] == [
        "recursive-delete",
        "git-history",
        "infrastructure",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("docker exec db psql -c 'DROP TABLE t'", "infrastructure"),
        ("mysql -e'drop/**/database a'", "infrastructure"),
        ("echo FLUSHALL | redis-cli", "infrastructure"),
        ("mongosh --eval 'db.orders.drop()'", "infrastructure"),
        ("docker run --entrypoint=rm image -r /data", "recursive-delete"),
        ('ssh host "cd $DIR && rm -r out"', "recursive-delete"),
        ("ssh host <<E\nrm -r out\nE", "recursive-delete"),
        ("flock a.lock -c 'rm -r out'", "recursive-delete"),
        ("curl -s a | docker exec -i db sh", "piped-script"),
        ("docker run -dit ubuntu bash", None),
        ("docker run image --version", None),
        ("docker rm -f web", None),
        ("npm run rm -r", None),
        ("ssh host", None),
        ("grep 'DROP TABLE' schema.sql", None),
        ("grep -v 'DROP TABLE' dump.sql | psql", None),
        ("echo 'DROP TABLE t' > a.sql; psql -c 'select 1'", None),
        ("psql -c 'select 1' && cat <<E > a.sql\nDROP TABLE t;\nE", None),
    ],
)
def test_text_counts_only_where_it_is_run(line, rule):
    assert rule_for(line) == rule


@pytest.mark.parametrize(
    ("preview", "deed"),
    [
        ("kubectl delete deploy web --dry-run=client", "kubectl delete deploy web --dry-run=none"),
        ("kubectl delete --all --dry-run=server pods", "kubectl delete pods --dry-run=server --dry-run=none"),
        ("kubectl -n a delete -f a.yaml --dry-run=client", "kubectl delete pod a --cache-dir --dry-run=client"),
        ("kubectl delete --help", "kubectl delete --raw /api/v1/pods/a --dry-run=client"),
        ("kubectl auth can-i delete pods", "kubectl delete role auth can-i"),
        ("kubectl --context a get pod delete", "kubectl --context get delete pod a"),
        ("ssh a kubectl delete pod a --dry-run=client", "kubectl delete pod a --dry-run=client; kubectl delete pod a"),
        ("helm uninstall web --dry-run", "helm uninstall web --dry-run=false"),
        ("terraform plan -destroy", "terraform apply -destroy plan"),
        ("tofu -chdir=a plan -destroy -out p", "tofu destroy -target plan"),
        ("pulumi destroy --preview-only", "pulumi -s preview destroy"),
        ("docker compose --dry-run down -v", "docker compose down -v"),
        ("git push --force --dry-run", "git push --force --dry-run --no-dry-run"),
        ("git push -fn", "git push -f -o -n"),
        ("git clean -fdn", "git clean -fd -e -n"),
        ("git rm -rfn a", "git rm -rf -- -n"),
        ("git reflog expire --all --dry-run", "git reset --hard --dry-run"),
        ("rsync -avn --delete a b", "rsync -av --delete --exclude -n a b"),
        ("wipefs -an /dev/sda", "wipefs -a /dev/sda"),
        ("fdisk -l", "fdisk /dev/sda"),
    ],
)
def test_a_preview_is_allowed_and_the_deed_is_not(preview, deed):
    assert rule_for(preview) is None
    assert rule_for(deed) not in (None, "cannot-read")


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ('echo $A "x${B}y" ${C:-d} ${#D} $A', ["A", "B", "C", "D"]),
        ("echo '$A' \\$B \"\\$C\" # $D", []),
        ("cat <<E\n'$A' \\$B\nE\ncat <<'E'\n$C\nE", ["A"]),
        ("sh -c 'echo $A' >$B; x=$(echo $C) ls ~ $?", ["A", "B", "C", "HOME", "?"]),
        (["echo", "$A"], []),
        (["bash", "-c", "echo $A"], ["A"]),
    ],
)
def test_the_variables_that_a_line_expands(line, names):
    assert shell.variables(line) == names


@pytest.mark.parametrize("wrapper", ["xargs ", "env ", "eval ", "uv run ", "ssh host "])
def test_nesting_has_a_cap(wrapper):
    assert rule_for(wrapper * 16 + "ls") is None
    assert "more than 16 programs" in POLICY.decide(Call("sh", {"command": wrapper * 17 + "ls"})).reason


@pytest.mark.parametrize(
    "line",
    [
        "xargs " * 2000 + "ls",
        "find . " + "-exec a " * 1000 + "\\;",
        "echo a | " * 1000 + "ls",
        "a $(" * 100 + "a" + ")" * 100,
        "env " + "-i " * 1000 + "ls",
        "ls && " * 1000 + "ls",
        "cat <<E\nE\n" * 101,
    ],
    ids=lambda line: line[:20],
)
def test_a_line_whose_reading_would_outgrow_it_is_refused(line):
    assert rule_for(line) == "cannot-read"


def test_a_long_chain_is_read():
    assert rule_for("ls && " * 390 + "rm -r a") == "recursive-delete"


def test_a_denial_says_when_a_condition_has_too_much_to_go_through():
    policy = load_policy("policy.yaml", b"rules: [{id: r, effect: allow, when: 'args.a.all(x, x == 1)'}]")
    assert "more than 10,000 items" in policy.decide(Call("t", {"a": [1] * 10_001})).reason
