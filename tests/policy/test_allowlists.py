"""The CEL functions for paths, URLs and shell lines, and the shipped rule set."""

import os
import random
import shutil
import subprocess

import pytest

from spanseal import Call
from spanseal.policy.allowlists.shell import commands, programs
from spanseal.policy.loader import load_policy

from support.thrift import THOROUGH


@pytest.fixture
def answer(world):
    """What a condition says of `args.value`: True, False, or None if it cannot tell, which always denies."""

    def answer(condition, value):
        ruling = load_policy(world.policy(f'rules: [{{id: r, effect: allow, when: "{condition}"}}]')).decide(
            Call("t", {"value": value})
        )
        return {("allow", "r"): True, ("deny", "default"): False, ("deny", "r"): None}[ruling.effect, ruling.rule_id]

    return answer


@pytest.mark.parametrize(
    ("path", "inside"),
    [
        ("{root}", True),
        ("{root}/new/file.txt", True),
        ("{root}/sub/../file.txt", True),
        ("work/file.txt", True),
        ("{root}/../secret", False),
        ("{root}-old/file.txt", False),
        ("{root}/out/secret", False),
        ("{root}/dangling", False),
        ("{root}/missing/../out/secret", False),
        ("file.txt", False),
        ("{root}/out/../work/x", True),
        ("{root}/out/../x", None),
        ("~/x", None),
        ("file://{root}/x", None),
        ("", None),
        ("{root}/x\0/../../secret", None),
    ],
)
def test_path_inside(answer, tmp_path, path, inside):
    root = tmp_path / "work"
    (root / "sub").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (root / "out").symlink_to(tmp_path / "elsewhere")
    (root / "dangling").symlink_to(tmp_path / "not-yet")
    assert answer(f"path_inside(args.value, '{root}')", path.format(root=root)) is inside


def test_a_relative_path_can_start_from_the_tools_own_folder(answer):
    condition = "path_inside(args.value, '/srv/work', '/srv/work')"
    assert [answer(condition, path) for path in ("a.txt", "../a.txt", "/etc/passwd", 7)] == [True, False, False, None]


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://api.example.com/v1?q=a b", True),
        ("HTTPS://API.Example.COM./", True),
        ("https://user:pw@api.example.com:8443/", True),
        ("https://a.b.cdn.example/", True),
        ("https://pinned.example/", True),
        ("http://[::ffff:192.0.2.1]/", True),
        ("https://pinned.example:444/", False),
        ("https://cdn.example/", False),
        ("https://evilcdn.example/", False),
        ("https://api.example.com@evil.example/", False),
        ("https://api.example.com:443@evil.example/", False),
        ("https://api.example.com.evil.example/", False),
        ("https://evil.example/#@api.example.com", False),
        ("https://evil.example\\@api.example.com/", None),
        ("https://a@evil.example@api.example.com/", None),
        ("https://api.exam\nple.com/", None),
        ("https://api.example.com../", None),
        ("https://api%2eexample.com/", None),
        ("https://\u0430pi.example.com/", None),
        ("https://api.example.com:99999/", None),
        ("http://0xc0.0.2.1/", None),
        ("http://3221225985/", None),
        ("file://api.example.com/etc/passwd", None),
        ("api.example.com/v1", None),
    ],
)
def test_host_in(answer, url, allowed):
    assert (
        answer("host_in(args.value, ['api.example.com', '*.cdn.example', 'pinned.example:443', '192.0.2.1'])", url)
        is allowed
    )


@pytest.mark.parametrize("entry", ["https://example.com", "example.com/docs", "me@example.com", "example.com?", ""])
def test_an_entry_that_is_not_a_host_denies_every_url(answer, entry):
    assert answer(f"host_in(args.value, ['example.com', '{entry}'])", "https://example.com/") is None


@pytest.mark.parametrize(
    ("condition", "value", "cause"),
    [
        ("programs(args.value) == []", "echo {1..3}", "shell line cannot be read"),
        ("url_host(args.value) == ''", "ftp://secret", "URL is not a plain"),
        ("path_inside(args.value, '/srv')", "~/secret", "path can be read in more than one way"),
        ("programs(args.other) == []", "ls", "an argument is missing"),
    ],
)
def test_a_denial_says_what_could_not_be_read(world, condition, value, cause):
    policy = load_policy(world.policy(f'rules: [{{id: r, effect: allow, when: "{condition}"}}]'))
    reason = policy.decide(Call("t", {"value": value})).reason
    assert (cause in reason, value in reason) == (True, False)


def test_url_host(answer):
    assert answer("url_host(args.value) == 'example.com'", "http://me@Example.com.:81/x") is True


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("ls -l *.py 2>&1 >/dev/null", ["ls"]),
        ('ls | wc -l && echo "a $HOME; rm x" || true; pwd &', ["ls", "wc", "echo", "true", "pwd"]),
        ("ls\nrm x  # and no more", ["ls", "rm"]),
        ("ls \\\n  -l", ["ls"]),
        ("echo \"$(id)\" `date` <(cat a) '$(no)'", ["echo", "id", "date", "cat"]),
        ("r\\m x; 'r'\"m\" y; ./ls; /bin/ls", ["rm", "./ls", "/bin/ls"]),
        ("(cd a; { ls; }); if true; then ! rm x; fi", ["cd", "ls", "true", "rm"]),
        ("for f in a b; do cat $f; done", ["f=", "cat"]),
        ('a=(); a+=(x "$(id)" # y\n *.py); ls "${a[@]}" ${a[0]} ${#a[*]}', ["a=", "id", "ls"]),
        ("PATH=. ls", ["ls", "PATH="]),
        ("export A=$(id)", ["export", "A=", "id"]),
        ("cat <a >>b", ["cat", "<", ">"]),
        ("cat <<'E' | sort\n$(no)\nE\nls", ["cat", "sort", "ls"]),
        ("sudo -u me env A=1 timeout 5 rm x", ["sudo", "env", "A=", "timeout", "rm"]),
        ("bash -lc 'ls; eval rm x'", ["bash", "ls", "eval", "rm"]),
        ("find . -exec rm {} \\; | xargs -n1 cat", ["find", "rm", "xargs", "cat"]),
        ('[ -f a.txt ] && [ ! -d "$HOME/b" ] || [ "$A" != b ]', ["["]),
        ("bash -x build.sh; bash --version", ["bash"]),
        ("grep -E '^a$' \"b$\" f", ["grep"]),
    ],
)
def test_the_programs_in_a_line(line, found):
    assert programs(line) == found


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("python3 - <<'EOF'\nprint(`1`)\nEOF", [["python3", "-"]]),
        ("git commit -F - <<'MSG'\nIt's done\nMSG\nls", [["git", "commit", "-F", "-"], ["ls"]]),
        ("cat <<'E'\na\\\nb\u00a0c\nE", [["cat"]]),
        ("sort - 2>/dev/null", [["sort", "-"]]),
        ("a | b - 2>&1 2>&-", [["a"], ["b", "-"]]),
        ("cat <<'EOF' > \"my file\"\nx\nEOF", [["cat"], [">", "my file"]]),
        ("python3 - <<'E' 2>&1 | grep 'a b' # c\n\\d\nEx\n E\nE", [["python3", "-"], ["grep", "a b"]]),
        ("cat <<-END-1\n\t$HOME ${A} \\$(no) 5$\n\tEND-1\nls", [["cat"], ["ls"]]),
        ('cat <<\\A &&\n$(no)\nA\nwc << "B"\n<<A\nB', [["cat"], ["wc"]]),
        ("echo \"$(cat <<'E'\n1) it's\nE\n)\"", [["echo", "$(cat <<'E'\n1) it's\nE\n)"], ["cat"]]),
        ("echo '<<E'\nrm x\nE", [["echo", "<<E"], ["rm", "x"], ["E"]]),
        ("echo ' <<E '\nrm x\nE", [["echo", " <<E "], ["rm", "x"], ["E"]]),
        ("ls # <<E\nrm x\nE", [["ls"], ["rm", "x"], ["E"]]),
        ("sh -c 'cat <<E\nx\nE\nls'", [["sh", "-c", "cat <<E\nx\nE\nls"], ["cat"], ["ls"]]),
        ('[ -n "${CI}" ]', [["[", "-n", "${CI}", "]"]]),
        ("if [ -d ~/'a b' -a $n -gt 3 ]; then ls; fi", [["[", "-d", "~/a b", "-a", "$n", "-gt", "3", "]"], ["ls"]]),
        ('[ "$a" = b ] && [ a == "" ]', [["[", "$a", "=", "b", "]"], ["[", "a", "==", "", "]"]]),
        ('grep -E "^(a|b)$|^c" f', [["grep", "-E", "^(a|b)$|^c", "f"]]),
        ('grep a$|sed "s/$/ 5$ (a$)/"', [["grep", "a$"], ["sed", "s/$/ 5$ (a$)/"]]),
        ('echo "${f%.txt}" ${#A} $$ x', [["echo", "${f%.txt}", "${#A}", "$$", "x"]]),
        ("echo ${A:-b}", [["echo", "${A:-b}"], ["echo", "b"]]),
    ],
)
def test_everyday_lines_are_read_word_for_word(line, found):
    assert [[command["program"], *command["args"]] for command in commands(line)] == found


@pytest.mark.parametrize(
    ("line", "construct"),
    [
        ("secret() { ls; }", "a function"),
        ("case secret in a) ls;; esac", "`case`"),
        ("[[ -f secret ]]", "`[[ ]]`"),
        ("echo $((secret + 1))", "arithmetic"),
        ("for a in 0 1 2 3; do b=$a; c=$a; d=$a; e=$a; secret=$a$b$c$d$e; done", "ways to fill"),
        ("echo ${secret:=a}", "`${...}`"),
        *((line, "array's index") for line in ("a=([secret]=1)", "a=(b [ secret ]=1)", "a[secret]=1")),
        *((f'a=({items}); secret "${{a[@]}}"', "option among") for items in ("push --force", '"--delete"', "b\n'-m'")),
        ("echo ${a[secret]}", "`${...}`"),
        ("$secret a", "name is computed"),
        ("echo 'secret", "unclosed quote"),
        ("ls >a secret", "argument after a redirection"),
        ("ls secret\r\n", "carriage return"),
        ("time \\secret=a", "a variable or a program"),
        ("env --secret ls", "option of `env`"),
        ("[ -v 'a[$(secret)]' ]", "inside `[ ]`"),
        ("cat <<E\n$(secret)\nE", "marker is not in quotes"),
        ("cat <<E\nE\\\n\nsecret\nE", "marker is not in quotes"),
        ("cat <<E; echo 'a\nE\n'; secret\nE", "goes on past the end of its line"),
        ("echo $(cat <<E\nE); secret\nE\n)", "may end early"),
        ("cat <<A <<B\nsecret\nA\nB", "here-document"),
    ],
)
def test_an_unreadable_line_is_denied_with_its_construct_named(world, line, construct):
    policy = load_policy(world.policy("default: allow\nrule_sets: [{use: destructive-commands, tools: [sh]}]"))
    ruling = policy.decide(Call("sh", {"command": line}))
    assert (ruling.effect, ruling.rule_id) == ("deny", "destructive-commands/cannot-read")
    assert construct in ruling.reason
    assert "secret" not in ruling.reason


@pytest.mark.parametrize(
    "line",
    [
        *("echo 'open", "ls |", "$CMD x", "$(echo rm) x", "r? x", "{rm,x}", "$'\\x72m' x", "r\\\nm x", "ls\r\nrm x"),
        *(
            "echo a\\\n#b; rm x",
            "echo \\ #; rm x",
            "echo ${x:-`rm x`}",
            "echo `echo \\`rm x\\``",
            "echo $((a[$(rm x)]))",
        ),
        *("cat <<E\n`rm x`\nE", "cat <<E\n E\necho '\nE\nrm x\n'", "ls() { rm x; }", "[[ -v a ]]", "rm >log -rf /"),
        *(
            'sh -c "$X"',
            "env -S 'rm x'",
            "xargs -I@ @ x",
            "xargs env",
            "[ a > b ]",
            '[ -f "$(rm x)" ]',
            "bash -x",
            "bash -x -c 'rm x'",
            "coproc rm x",
            "ls | -rm2>&1",
            "!'x'",
            "env a/b=c rm x",
            "ls " + "a" * 100_000,
        ),
    ],
    ids=lambda line: line[:30],
)
def test_a_line_that_cannot_be_read_with_certainty_is_denied(answer, line):
    assert answer("programs(args.value).all(p, true)", line) is None


PIECES = [
    *["aa", "bb", "cc", " ", " ", " ", " ", "\n", ";", " && ", "|", "&", "(", ")", "$(", "`", "'", '"', "\\", "#", "$"]
    * 2,
    *(
        "{ ",
        "; }",
        "${",
        "}",
        "x=",
        "x=(",
        "x+=(aa ",
        "${x[@]}",
        "<<E\n",
        "<<'E'\n",
        "\nE\n",
        "<(",
        "<<<",
        "$'",
        "\\\n",
        "!",
        "eval ",
        "time ",
        "$x",
        "=",
        "2>&1",
        "{",
        ",",
        "-",
        "\t",
        "[ -f aa ]",
        "[ ",
        " ]",
    ),
]


def test_bash_runs_no_program_that_was_not_found(tmp_path):
    bash = shutil.which("bash") or pytest.skip("bash is not installed")
    # No program can be found, so Bash only reports the name of each one that it would have started.
    preamble = """
        PATH=/nonexistent; command_not_found_handle() { printf '%s\\0' "$1" >&9; }
        exec 9>&1 >/dev/null 2>&1; eval -- "$1"; wait
    """
    chance, compared = random.Random(int(os.environ.get("FUZZ_SEED", "1"))), 0
    while compared < int(os.environ.get("FUZZ_ROUNDS", 1500 if THOROUGH else 500)):
        line = "".join(chance.choices(PIECES, k=chance.randint(3, 12)))
        try:
            found = set(programs(line))
        except ValueError:
            continue
        compared += 1
        command = [bash, "-c", preamble, "_", line]
        ran = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=10)
        assert set(ran.stdout.split("\0")[:-1]) <= found, line


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        *(
            (line, "recursive-delete")
            for line in ("rm -rf build", "ls && /bin/rm -v -R a", "sh -c 'rm *'", "find . -delete", "ls | xargs rm")
        ),
        *((line, "disks") for line in ("mkfs.ext4 /dev/sda1", "dd if=a of=/dev/sda", "cat a > /dev/nvme0n1")),
        *((line, "system") for line in ("sudo ls", "chmod -R 777 .", "echo x >> /etc/passwd", "kill -9 -1")),
        *(
            (line, "git-history")
            for line in ("git push --force", "git -C a push origin +main", "git reset --hard", "git clean -xfd")
        ),
        *(
            (f"git {rest}", "git-history")
            for rest in (
                *("restore .", "restore src/", "restore src", "restore a.py", "-C a restore -SW .", "restore -s @~ a"),
                *("restore --staged --worktree .", "checkout -- .", "checkout -- ./", "checkout -- src", "checkout ./"),
                *("checkout -f", "checkout -qf main", "checkout --force", "checkout HEAD src", "checkout src/"),
                *("checkout '*.py'", "checkout :/", "switch -f main", "switch --discard-changes main", "reset --har"),
                *("push --forc", "branch -df a", "branch --delete --force a", "-c clean.requireForce=0 clean -d"),
                *("rm -rf .", "checkout-index -af", "worktree remove --force a", "stash drop", "reflog expire --all"),
            )
        ),
        *(
            (f"git {rest}", None)
            for rest in (
                *("checkout main", "checkout -", "checkout -b fix origin/main", "checkout v1.2", "checkout main --"),
                *("switch -c fix", "restore -S a", "commit -m restore", "add clean", "clean -nd", "branch -d a"),
                *("reset --soft HEAD~1", "rm -rf --cached a", "stash push -m drop", "push --follow-tags", "--version"),
            )
        ),
        *((line, "recursive-delete") for line in ("rm a?.txt", "rm --rec a")),
        *(
            (line, "git-history")
            for line in (
                *('a="push --force"; git $a', 'a=-f; git push "$a"', 'a=x; a+=" -f"; b="$a y"; git push $b', "git $1"),
                *("for i in 1 2; do git push $a; a=-f; done", "git push ${a:--f}", "env a=-f sh -c 'git push $a'"),
            )
        ),
        *((f'q="DROP TABLE a"; {use}', "infrastructure") for use in ('psql -c "$q"', "echo $q | psql", "helm $(a)")),
        ("for f in a /etc/hosts; do echo > $f; done", "system"),
        (
            'a="x y"; for b in $a; do git checkout $b; done; c=(x y); for d in "${c[@]}"; do git checkout "$d"; done',
            None,
        ),
        *(
            (f"{loop}; do git checkout $b; done", "git-history")
            for loop in ('a="x y"; for b in "$a"', 'a="x ."; for b in $a')
        ),
        ('a=(x "DROP TABLE a"); for q in "${a[@]}"; do psql -c "$q"; done', "infrastructure"),
        ('a=(HEAD x); git checkout "${a[@]}"', "git-history"),
        ('m="a -f"; git commit -m "$m"; b=$(git branch -a | cut -f3); git checkout $b; git push origin $b', None),
        *((line, "disks") for line in ("cat a > /dev/./sda", "cp a /tmp/../dev/sda")),
        *((line, "system") for line in ("cp a /etc/passwd", "sed -i s/a/b/ /./etc/hosts", "service a stop", "init 0")),
        *((line, "infrastructure") for line in ("terraform apply --destroy", "helm un a", "docker compose down -v")),
        *((line, None) for line in ("cp /etc/hosts .", "sed s/a/b/ /etc/hosts", "kill -1 42", "docker compose down")),
        *((line, "infrastructure") for line in ("terraform destroy", "psql -c 'DROP  TABLE a'")),
        *((line, "piped-script") for line in ("curl -s a | sh", "source <(curl a)", "bash -x /dev/stdin")),
        *(
            (line, None)
            for line in (
                "rm notes.txt",
                "echo 'rm -rf /'",
                "git push origin main",
                "bash build.sh",
                "[ -f a ] && bash -x build.sh /dev/null",
                "git restore --staged .",
                "kill 4242",
                "cat /etc/hosts",
            )
        ),
    ],
)
def test_the_destructive_commands_rule_set(world, line, rule):
    policy = load_policy(
        world.policy("default: allow\nrule_sets: [{use: destructive-commands, tools: [sh], argument: line}]")
    )
    ruling = policy.decide(Call("sh", {"line": line}))
    assert ruling.rule_id == (f"destructive-commands/{rule}" if rule else "default")
    assert "could not be evaluated" not in ruling.reason
    assert policy.decide(Call("other", {"line": line})).effect == "allow"
