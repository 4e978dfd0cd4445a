"""OpenAI's own Codex CLI, set up as the docs say, on a fleet that serves a scripted model."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.fleet import running_fleet
from tests.support.network import in_own_network
from tests.support.scripted_models import save_scripted_model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
CODEX = ROOT / ".venv-codex/node_modules/.bin/codex"
(DOCUMENTED,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
OFFLINE = """
check_for_update_on_startup = false
approval_policy = "never"
analytics.enabled = false
feedback.enabled = false
otel = {exporter = "none", trace_exporter = "none", metrics_exporter = "none"}
features = {apps = false, plugins = false, daemon_auto_start = false, daemon_updates = false}
"""

NOTE = "High water is at noon"
CALL = '<tool_call>\n{"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}\n</tool_call>'
ANSWER = "I have read the note."
# The model goes by the prompt's last token, which is <|read|> only if the note has come back.
TEMPLATE = """
{%- if tools %}<|im_start|>system
{{ tools | tojson }}
Call one as <tool_call>{"name": name, "arguments": arguments}</tool_call><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if messages[-1].role == "tool" %}
{{- "<|read|>" if "NOTE" in messages[-1].content else "<|lost|>" }}
{%- endif %}
{%- endif %}""".replace("NOTE", NOTE)
CONTEXT_TOKENS = 65536  # the model has a token for each byte of Codex's prompt


def save_model(folder):
    scripts = CALL, f"<|read|>{ANSWER}", "<|lost|>No luck."
    markers = ["<tool_call>", "</tool_call>", "<|read|>", "<|lost|>"]
    save_scripted_model(folder, TEMPLATE, *scripts, markers=markers)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"max_position_embeddings": CONTEXT_TOKENS}))


@in_own_network
def test_codex_calls_a_tool_runs_it_and_finishes_its_turn(tmp_path):
    if not CODEX.exists():
        pytest.fail("This test needs Codex. Run tests/support/install_codex.sh", pytrace=False)
    model, home, work = (tmp_path / name for name in ("model", "home", "work"))
    for folder in (model, home, work):
        folder.mkdir()
    save_model(model)
    (work / "note.txt").write_text(NOTE)
    chat = {"kind": "chat", "source": str(model), "max_context": CONTEXT_TOKENS}
    with running_fleet({"chat": chat | {"sampling": {"temperature": 0}}}) as fleet:
        provider = DOCUMENTED.replace("http://127.0.0.1:8000", fleet.url)
        (home / "config.toml").write_text(OFFLINE + provider)
        done = subprocess.run(
            [CODEX, "exec", "--json", "--strict-config", "--skip-git-repo-check", "Read note.txt"],
            cwd=work,
            env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    *events, ending = map(json.loads, done.stdout.splitlines())
    *_, ran, said = (event["item"] for event in events if event["type"] == "item.completed")
    assert (said["type"], said["text"]) == ("agent_message", ANSWER), done.stdout + done.stderr
    assert (ran["type"], ran["exit_code"]) == ("command_execution", 0)
    assert NOTE in ran["aggregated_output"]
    assert ending["type"] == "turn.completed"
    # The usage is of both requests, and the second starts with the whole of the first.
    assert ending["usage"]["cached_input_tokens"] > 0.49 * ending["usage"]["input_tokens"]
