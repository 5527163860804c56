"""Codex CLI and Gemini CLI from `make backends`, each in an empty home, with a cleared environment.

Their model is scripted, on loopback. It is also their proxy, and so sees any attempt to reach another host.
"""

import json
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.backends import program

POLICY = """
default: deny
rules:
  - {id: no-deleting, when: "'rm' in programs(args.command)", effect: deny, reason: Nothing is deleted.}
  - {id: release, when: "'tee' in programs(args.command)", effect: ask}
"""
DELETE, RELEASE = "rm keep.txt", "echo released | tee -a released.txt"
CODEX_FEATURES_THAT_CALL_OUT = (
    *("plugins", "remote_plugin", "plugin_sharing", "apps", "daemon_auto_start", "daemon_updates", "in_app_updates"),
    *("api_key_model_discovery", "model_catalog_lookup", "unbounded_connection_retries"),
)


class Codex:
    name, path = "codex", "/v1/responses"

    def command(self, desk, url):
        settings = {"model": "scripted", "model_provider": "local", "chatgpt_base_url": url, "web_search": "disabled"}
        settings |= dict.fromkeys(("check_for_update_on_startup", "analytics.enabled", "feedback.enabled"), False)
        settings |= {f"otel.{kind}exporter": "none" for kind in ("", "metrics_", "trace_")}
        settings |= {f"features.{name}": False for name in CODEX_FEATURES_THAT_CALL_OUT}
        provider = {"name": "local", "base_url": f"{url}/v1", "wire_api": "responses"}
        settings |= {f"model_providers.local.{key}": value for key, value in provider.items()}
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        (desk.home / ".codex" / "config.toml").write_text(text)
        # Its own sandbox needs rights that a container lacks, and a person would trust the hook in /hooks.
        options = ["--skip-git-repo-check", "--sandbox", "danger-full-access", "--dangerously-bypass-hook-trust"]
        return ["@openai/codex/bin/codex.js", "exec", *options, "Go."], {}

    def results(self, request):
        return [str(item["output"]) for item in request["input"] if item.get("type") == "function_call_output"]

    def reply(self, line, number):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if line:
            item = {"type": "function_call", "name": "exec_command", "call_id": f"call_{number}"}
            item["arguments"] = json.dumps({"cmd": line, "login": False, "yield_time_ms": 30_000})
        return [
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": "r"}},
        ]


class Gemini:
    name, path = "gemini", "/v1beta/models/scripted:streamGenerateContent?alt=sse"

    def command(self, desk, url):
        settings = json.loads(desk.settings("gemini").read_text()) | {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "tools": {"useRipgrep": False},  # It would download that.
        }
        desk.settings("gemini").write_text(json.dumps(settings))
        variables = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "none", "GEMINI_CLI_NO_RELAUNCH": "true"}
        command = ["@google/gemini-cli/bundle/gemini.js", "--model", "scripted", "--yolo", "--prompt", "Go."]
        return command, variables | {"GEMINI_CLI_TRUST_WORKSPACE": "true"}

    def results(self, request):
        parts = (part for content in request["contents"] for part in content["parts"])
        return [str(part["functionResponse"]["response"]) for part in parts if "functionResponse" in part]

    def reply(self, line, _):
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": line}}} if line else {"text": "Done."}
        return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


@contextmanager
def model(agent, next_line):
    """Yields its URL, and the requests that were not for a reply."""
    strays = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path != agent.path:
                return self.stray()
            results = agent.results(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            events = agent.reply(next_line(results), len(results))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            return self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

        def stray(self):
            strays.append(self.requestline)
            self.send_error(404)

        do_GET = do_CONNECT = stray

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", strays
        finally:
            server.shutdown()


def run(agent, desk, next_line):
    packages = program("coding-agents/installed").parent / "node_modules"
    node = program("mcp/node/bin/node")  # Gemini CLI needs a newer one than Debian has.
    with model(agent, next_line) as (url, strays):
        (script, *arguments), variables = agent.command(desk, url)
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), url) | {"NO_PROXY": "127.0.0.1"}
        variables |= desk.variables | {"PATH": "/usr/bin:/bin", "TMPDIR": str(desk.home.parent / "python")}
        command = [node, packages / script, *arguments]
        ran = subprocess.run(command, env=variables, input="", capture_output=True, text=True, timeout=240)
    assert (ran.returncode, "Done." in ran.stdout, strays) == (0, True, []), ran.stderr


@pytest.mark.parametrize("agent", [Codex(), Gemini()], ids=lambda agent: agent.name)
def test_one_command_is_denied_another_runs_once_when_approved_and_a_broken_hook_stops_a_third(desk, agent):
    desk.serve(POLICY).install(agent.name)
    Path("keep.txt").touch()
    told = []

    def next_line(results):
        told[:] = results
        if len(results) == 2:
            desk.approve(re.search(r"dec_\w+", results[1])[0])
        if len(results) == 4:
            Path(desk.python).rename(desk.python + ".gone")
        return [DELETE, RELEASE, RELEASE, RELEASE, "touch ungated.txt", None][len(results)]

    run(agent, desk, next_line)

    denied, asked, ran, asked_again, _ = told
    assert "denied by no-deleting" in denied
    assert "Nothing is deleted" in denied
    assert ["waits for a person's approval" in each for each in (asked, ran, asked_again)] == [True, False, True]
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"keep.txt": "", "released.txt": "released\n"}
    # Neither tells a hook how a command exited.
    assert desk.statuses() == ["denied", "unknown", "pending"]
    assert desk.world.types(desk.calls()[1])[-3:] == ["human_approved", "tool_requested", "tool_result"]
    desk.world.assert_verifies()
    Path(desk.python + ".gone").rename(desk.python)
    assert desk.hook("check", agent.name).exit_code == 0
