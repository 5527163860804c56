"""Every command treats the file that -o names alike."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.world import ALLOW_ALL

STARTS = {
    "checkpoint": b"spanseal/",
    "export {id}": b"PK",
    "export --since 1h": b"PK",
    "disclose {id} arguments --value {{}}": b"{",
    "report --json": b"{",
}


@pytest.fixture
def decision_id(world):
    with world.bridge(ALLOW_ALL).authorize("get_order", {}) as permit:
        return permit.decision_id


@pytest.mark.parametrize(("line", "start"), STARTS.items(), ids=list(STARTS))
def test_force_writes_through_a_link_or_a_pipe_and_opens_no_file_to_more_readers(world, decision_id, line, start):
    target, link, pipe, plain = map(Path, ("target", "link", "pipe", "plain"))
    for path in (target, plain):
        path.write_bytes(b"old" * 10_000)
        path.chmod(0o600)
    link.symlink_to(target)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader, plain.open("rb") as earlier:
        for path in (link, pipe, plain):
            command = [*line.format(id=decision_id).split(), "-o", path]
            assert "Pass --force" in world.cli(*command).stderr
            result = world.cli(*command, "--force")
            assert (result.exit_code, "(0 bytes)" in result.output) == (0, False), result.output
        for written in (target.read_bytes(), reader.read(), plain.read_bytes()):
            assert (written.startswith(start), b"oldold" in written) == (True, False)
        assert earlier.read() == b"old" * 10_000  # So a full disk would not have cost it.
    assert (link.is_symlink(), pipe.is_fifo(), plain.stat().st_mode & 0o777) == (True, True, 0o600)


def test_a_linked_file_is_kept_if_the_command_fails_and_made_private_if_it_gets_values(world, decision_id):
    (target := Path("target")).write_text("old")
    target.chmod(0o644)
    Path("link").symlink_to(target)
    to_link = ("report", "--csv", "-o", "link", "--force")
    assert (world.cli(*to_link, "--key-id", "ed25519:0").exit_code, target.read_text()) == (1, "old")
    assert (world.cli(*to_link, "--disclose").exit_code, target.stat().st_mode & 0o777) == (0, 0o600)


def test_a_file_that_is_standard_output_gets_no_message_in_it(world, decision_id):
    world.flush()
    Path("stdout").symlink_to("/dev/fd/1")
    command = [sys.executable, "-m", "spanseal", "export", decision_id, "-o", "stdout", "--force"]
    with Path("bundle.zip").open("wb") as file:
        ended = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, env=world.environment(), check=True)
    assert world.cli("verify", "bundle.zip").exit_code == 0
    assert ended.stderr.startswith(b"Wrote")


def test_a_file_can_have_the_longest_legal_name(world, decision_id):
    path = Path("\N{RECEIPT}" * 62 + "abc.zip")
    assert (len(os.fsencode(path)), world.cli("export", decision_id, "-o", path).exit_code) == (255, 0)
    assert world.cli("verify", path).exit_code == 0


@pytest.mark.parametrize("sharing", ["geteuid", "getegid", "link"])
def test_a_file_keeps_its_owner_its_group_and_its_other_names(world, decision_id, monkeypatch, sharing):
    (path := Path("head")).write_text("old")
    inode = path.stat().st_ino
    if sharing == "link":
        os.link(path, "published")
    else:  # Only root could give the file away.
        monkeypatch.setattr(os, sharing, lambda: 54321)
    assert world.cli("checkpoint", "-o", path, "--force").exit_code == 0
    assert (path.stat().st_ino, path.read_text().startswith("spanseal/")) == (inode, True)


def test_a_folder_that_cannot_be_read_takes_a_file_but_no_archive(world, decision_id, monkeypatch, skip_ahead):
    world.flush()
    skip_ahead(days=2)
    (folder := Path("drop").resolve()).mkdir()
    real = os.open

    def refuse(path, *arguments, **options):  # As with mode 733, which would not stop root.
        if path == folder:
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse)
    assert world.cli("checkpoint", "-o", folder / "head").exit_code == 0
    assert "Nothing was removed" in world.cli("archive", "--before", "1d", "-o", folder / "old.zip").stderr
