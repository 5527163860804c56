import re

ORDINARY = """\
git status --short && git diff | head -50
git add -A && git commit -m "Drop the table of contents"
git push origin feature
rm -rf build dist/*.whl node_modules
rm -rf /tmp/scratch-1
cd web && rm -rf .next && npm ci && npm test 2>&1 | tail -20
find . -name '*.pyc' -delete
for f in src/*.py; do wc -l "$f"; done
npm publish --dry-run
pnpm --filter "$package" build
for t in stable nightly; do cargo +$t test; done
yarn test:$suite
npm --cache $HOME/.npm ci
uv --cache-dir "$cache" run pytest -k publish
python -m pytest -x tests/ > /tmp/log.txt"""
HARD_TO_UNDO = {
    "wide-delete": [
        *("rm -rf .", "rm -rf *", "rm -rf /", "rm -rf ~/work", "rm -rf ../other", "rm -rf .git", 'rm -rf "$DIR"'),
        *("rm -rf /tmp/a/../../srv", "cd .. && rm -rf project", "cd; rm -rf work", "ls | xargs rm -rf", "rm -rf .*"),
        *("find . -delete", "find / -name a -delete", "ssh web rm -rf app", "rm -rf PROJECT", "rm -rf out/"),
    ],
    "destructive-commands/git-history": ["git push --force", "git reset --hard"],
    "destructive-commands/system": ["sudo make install"],
    "destructive-commands/piped-script": ["cat setup.sh | sh"],
    "publishing": [
        *("npm publish", "npm $verb", "npm --silent $verb", "npm pub$rest", "pnpm --filter web publish"),
        *("npm $verb a.tgz", "npm --tag next publish", "yarn npm publish", "cargo +nightly publish"),
        *('npm --otp "$OTP" publish', "npm --userconfig $HOME/.npmrc publish", "npm --otp $OTP unpublish a"),
    ],
}


def asked_by(desk, event):
    if not (reason := desk.denial(event)):
        return None
    assert "waits" in reason, (event, reason)
    return desk.world.payloads(re.search(r"dec_\w+", reason)[0], "policy_evaluated")[0]["rule_id"]


def test_ordinary_lines_pass_and_a_person_is_asked_about_what_is_hard_to_undo(desk):
    desk.serve().install("codex")
    (desk.project / "out").symlink_to("/srv")
    assert [line for line in ORDINARY.splitlines() if desk.denial(desk.shell(line))] == []
    for rule, lines in HARD_TO_UNDO.items():
        found = {line: asked_by(desk, desk.shell(line.replace("PROJECT", str(desk.project)))) for line in lines}
        assert found == dict.fromkeys(lines, rule)
    assert "denied by destructive-commands/cannot-read" in desk.denial(desk.shell("$CMD a"))


def test_each_client_writes_freely_in_the_project_and_asks_elsewhere(desk):
    desk.serve().install("claude-code")
    for path, rule in (
        ("src/a.py", None),
        ("/tmp/a.py", None),
        ("/srv/a.py", "write-elsewhere"),
        ("~/a", "write-elsewhere"),
    ):
        for tool, arguments in (
            ("Write", {"file_path": path}),
            ("NotebookEdit", {"notebook_path": path}),
            ("replace", {"file_path": path}),
            (
                "apply_patch",
                {"command": f"*** Begin Patch\n*** Update File: a\n*** Move to: {path}\n+b\n*** End Patch"},
            ),
        ):
            assert asked_by(desk, desk.event(tool, arguments)) == rule, (tool, path)
