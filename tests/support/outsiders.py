"""Witnesses and a time-stamp authority that others wrote: torchwood's litewitness, Sigstore's server and OpenSSL."""

import base64
import hashlib
import re
import shutil
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from support.backends import fetch_when, free_port, program, running
from support.waiting import until


class Witness:
    """It has a key and an ssh-agent of its own. `stop` and `start` keep its address and its memory."""

    def __init__(self, name, folder, stack):
        self.name, self.url, self._folder = name, f"http://127.0.0.1:{free_port()}", folder
        self._server, self._origins = stack.enter_context(ExitStack()), set()
        key, self._socket = Ed25519PrivateKey.generate(), folder / f"{name}.sock"
        stack.enter_context(running(["ssh-agent", "-D", "-a", self._socket], stdout=subprocess.DEVNULL))
        private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        add, env = [shutil.which("ssh-add"), "-"], {"SSH_AUTH_SOCK": str(self._socket)}
        until(lambda: subprocess.run(add, input=private, env=env, capture_output=True).returncode == 0)
        public = base64.b64decode(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).split()[1])
        self._fingerprint = "SHA256:" + base64.b64encode(hashlib.sha256(public).digest()).decode().rstrip("=")
        self.start()

    def start(self):
        command = [program("peers/litewitness"), "-name", f"witness.example/{self.name}", "-key", self._fingerprint]
        command += ["-db", f"{self.name}.db", "-ssh-agent", self._socket, "-listen", self.url.removeprefix("http://")]
        with (log := self._folder / f"{self.name}.log").open("w") as file:
            self._server.enter_context(running(command, cwd=self._folder, stderr=file))
        fetch_when(self.url, seconds=30)
        self.key = re.search(r'vkey="?([^"\s]+)', log.read_text())[1]

    def stop(self):
        self._server.close()

    def enrol(self, verifier_key):
        if (origin := verifier_key.partition("+")[0]) not in self._origins:
            self._origins.add(origin)
            self._control("add-log", "-origin", origin)
        self._control("add-key", "-origin", origin, "-key", verifier_key)

    def _control(self, *arguments):
        command = [program("peers/witnessctl"), *arguments, "-db", f"{self.name}.db"]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)


@contextmanager
def witnesses(*names):
    if not shutil.which("ssh-agent"):
        pytest.skip("litewitness needs ssh-agent, which is not installed")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:  # A socket's path must be short.
        yield [Witness(name, Path(folder), stack) for name in names]


@contextmanager
def authority(chain):
    """Yields its URL, and writes its certificates to `chain`."""
    port = free_port()
    with running([program("peers/timestamp-server"), f"-port={port}"], stderr=subprocess.DEVNULL, env={}):
        url = f"http://127.0.0.1:{port}/api/v1/timestamp"
        chain.write_text(fetch_when(f"{url}/certchain", seconds=30).text)
        yield url


_OPENSSL_TSA = """\
[tsa]
default_tsa = ours
[ours]
serial = serial
signer_digest = sha256
default_policy = 1.2.3
digests = sha256
"""


@contextmanager
def openssl_authority(folder):
    """`openssl ts`, which sends its own certificate and then its issuers'. Yields its URL and its root's file."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")

    def openssl(line):
        return subprocess.run(["openssl", *line.split()], cwd=folder, capture_output=True, check=True).stdout

    new = "req -x509 -nodes -days 2 -subj /CN={0} -keyout {0}.key -out {0}.pem -newkey "
    curve = "ec -pkeyopt ec_paramgen_curve:P-256"
    openssl(new.format("root") + curve)
    openssl(new.format("issuer") + f"{curve} -CA root.pem -CAkey root.key")
    # An RSA certificate is the longest of the three, and DER would put it last.
    purpose = "-addext extendedKeyUsage=critical,timeStamping -addext basicConstraints=CA:FALSE"
    openssl(new.format("tsa") + f"rsa:2048 -CA issuer.pem -CAkey issuer.key {purpose}")
    (folder / "chain.pem").write_text((folder / "issuer.pem").read_text() + (folder / "root.pem").read_text())
    (folder / "tsa.cnf").write_text(_OPENSSL_TSA)

    class Stamping(BaseHTTPRequestHandler):
        def do_POST(self):
            (folder / "query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
            reply = openssl(
                "ts -reply -config tsa.cnf -queryfile query -signer tsa.pem -inkey tsa.key -chain chain.pem"
            )
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(reply)

    with HTTPServer(("127.0.0.1", 0), Stamping) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", folder / "root.pem"
        finally:
            server.shutdown()


def verifier_key(world, *key_id):
    return world.cli("keys", "vkey", *key_id).stdout.strip()


def policy_file(world, witnesses, threshold="all", *, urls=True, logs=None, name=None):
    lines = [f"log {key}" for key in ([verifier_key(world)] if logs is None else logs)]
    lines += [f"witness {each.name} {each.key} {each.url if urls else ''}" for each in witnesses]
    lines += [f"group enough {threshold} {' '.join(each.name for each in witnesses)}", "quorum enough", ""]
    (path := world.folder / (name or ("witnesses.txt" if urls else "offline.txt"))).write_text("\n".join(lines))
    return path


def enrolled(world, witnesses, threshold="all"):
    """Returns the operator's file."""
    assert world.cli("keys", "init").exit_code == 0
    for witness in witnesses:
        witness.enrol(verifier_key(world))
    return policy_file(world, witnesses, threshold)
