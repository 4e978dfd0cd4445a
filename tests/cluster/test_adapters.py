"""Adapters on a real fleet, while their folder and the config change. The tests run in order."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Event
from types import SimpleNamespace

import anthropic
import openai
import pytest
import yaml
from transformers import AutoModelForCausalLM

from tests.support.adapters import copy_over, cut_short, edit_config, save_lora
from tests.support.fleet import running_fleet, wait_for
from tests.support.models import SMOL, hub_tokenizer, plain_greedy, save_tiny_chat_model

pytestmark = pytest.mark.slow

KEYS = {
    "admin": "9f3a61c07be25d48a1",
    "tenant": "4c8e07d1b95a3f26e7",
    "plain": "b27d5e90a4c16f38d2",
}
ASKED = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    home = tmp_path_factory.mktemp("adapters")
    save_tiny_chat_model(home / "base", max_position_embeddings=4096)
    base, tokenizer = AutoModelForCausalLM.from_pretrained(home / "base"), hub_tokenizer(SMOL)
    models = {f"v{i}": save_lora(base, home / f"v{i}", i, lora_alpha=32) for i in range(3)}
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)
    for name, version in {"red": "v0", "green": "v1", "dora": "v2"}.items():
        copy_over(home / version, home / "loras" / name)
    edit_config(home / "loras" / "dora", use_dora=True)
    (home / "keys").write_text("".join(f"{name}: {key}\n" for name, key in KEYS.items()))
    reply = cache(lambda name: tokenizer.decode(plain_greedy(models.get(name, base), prompt, 8)))
    return SimpleNamespace(home=home, loras=home / "loras", reply=reply)


@pytest.fixture(scope="module")
def fleet(files):
    model = {"kind": "chat", "source": str(files.home / "base"), "replicas": {"max": 1}}
    models = {"base": model | {"adapters": str(files.loras), "aliases": ["big"]}, "later": model}
    clients = {
        "admin": {"admin": True},
        "tenant": {"models": ["red"]},
        "plain": {"models": ["big"]},
    }
    with running_fleet(models, api_keys_file=str(files.home / "keys"), clients=clients) as running:
        running.http.headers["Authorization"] = f"Bearer {KEYS['admin']}"
        yield running


def client(fleet, name="admin"):
    return fleet.openai.with_options(api_key=KEYS[name])


def ask(fleet, model, name="admin"):
    settings = {"model": model, "messages": ASKED, "max_tokens": 8, "temperature": 0}
    answer = client(fleet, name).chat.completions.create(**settings)
    assert answer.model == (model or "red")
    return answer.choices[0].message.content


def get(fleet, path, name="admin", **headers):
    return fleet.http.get(path, headers={"Authorization": f"Bearer {KEYS[name]}", **headers})


def cards(fleet, name="admin"):
    return {card.id: card.parent for card in client(fleet, name).models.list()}


def test_an_adapter_is_a_model_in_every_dialect(fleet, files):
    assert cards(fleet) == {
        "base": None,
        "big": "base",
        "later": None,
        "green": "base",
        "red": "base",
    }
    assert client(fleet).models.retrieve("red").root == "red"
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda model: ask(fleet, model), ["red", "base", "green"]))
    assert replies == [files.reply(each) for each in ("v0", "base", "v1")] and len({*replies}) == 3
    response = client(fleet).responses.create(
        model="red", input=ASKED, max_output_tokens=16, temperature=0
    )
    assert response.model == "red" and response.output_text.startswith(replies[0])
    claude = anthropic.Anthropic(base_url=fleet.url, api_key=KEYS["admin"], max_retries=0)
    message = claude.messages.create(
        model="green", messages=ASKED, max_tokens=8, extra_body={"temperature": 0}
    )
    assert (message.model, message.content[0].text.strip()) == ("green", replies[2].strip())
    counted = claude.messages.count_tokens(model="green", messages=ASKED)
    assert counted.input_tokens >= message.usage.input_tokens
    for path in ("/models/red/", "/models/red/health", "/tokenizer_info?model=red"):
        assert get(fleet, path).status_code == 200
    usage = get(fleet, "/usage").json()["models"]
    assert [usage[name]["requests"] for name in ("base", "red", "green")] == [1, 2, 2]
    metrics = get(fleet, "/metrics", Accept="text/plain").text
    assert 'fleetserve_generated_tokens_total{client="admin",model="green"} 16' in metrics


def test_one_that_is_refused_says_why(fleet):
    with pytest.raises(openai.BadRequestError, match=r"use_dora.*model of its own"):
        ask(fleet, "dora")
    health = get(fleet, "/health").json()
    assert health["status"] == "healthy" and "adapter 'dora'" in fleet.output
    assert (state := health["models"]["base"]["adapters"])["served"] == 2 and "dora" in state[
        "errors"
    ]


def test_a_client_has_only_the_adapters_in_its_models(fleet, files):
    assert cards(fleet, "tenant") == {"red": "base"}
    assert cards(fleet, "plain") == {"base": None, "big": "base"}
    assert ask(fleet, "red", "tenant") == ask(fleet, "", "tenant") == files.reply("v0")
    for name, model in (("tenant", "green"), ("tenant", "base"), ("plain", "red")):
        with pytest.raises(openai.PermissionDeniedError):
            ask(fleet, model, name)
    for name in ("tenant", "plain"):
        texts = [get(fleet, path, name).text for path in ("/health", "/plan", "/usage", "/")]
        assert not any("green" in text or "dora" in text for text in texts)
    assert get(fleet, "/health", "tenant").json()["models"]["red"]["status"] == "healthy"


def test_edits_restart_no_replica_and_fail_no_request(fleet, files):
    pids, stop = fleet.pids("base") + fleet.pids("later"), Event()

    def keep_asking():
        return {ask(fleet, "green") for _ in range(5000) if not stop.is_set()}

    with ThreadPoolExecutor(2) as threads:
        asking = [threads.submit(keep_asking) for _ in range(2)]
        try:
            copy_over(files.home / "v2", files.loras / "blue")
            assert ask(fleet, "blue") == files.reply("v2")
            cut_short(files.loras / "green")
            wait_for(
                lambda: (
                    "green" in get(fleet, "/health").json()["models"]["base"]["adapters"]["errors"]
                )
            )
            shutil.rmtree(files.loras / "green")
            copy_over(files.home / "v2", files.loras / "green")
            assert ask(fleet, "green") == files.reply("v2")
            shutil.rmtree(files.loras / "blue")
            wait_for(lambda: "blue" not in cards(fleet))

            document = yaml.safe_load(fleet.config.read_text())
            models = document["applications"][0]["args"]["models"]
            models["later"] = models["later"] | {"adapters": {"first": str(files.home / "v1")}}
            fleet.config.write_text(yaml.safe_dump(document))
            command = [
                sys.executable,
                "-m",
                "serve_app",
                "apply",
                fleet.config,
                "--port",
                str(fleet.port),
            ]
            subprocess.run(command, check=True, timeout=300)
            assert ask(fleet, "first") == files.reply("v1")
        finally:
            stop.set()
    assert set().union(*(each.result() for each in asking)) <= {
        files.reply("v1"),
        files.reply("v2"),
    }
    assert fleet.pids("base") + fleet.pids("later") == pids
    assert get(fleet, "/plan").json()["models"]["later"]["adapter_bytes"] == 64 << 20


def test_a_stream_ends_on_its_weights_after_they_and_its_replica_are_gone(fleet, files):
    def stream():
        settings = {"model": "red", "messages": ASKED, "max_tokens": 2000, "temperature": 0}
        chunks = client(fleet).chat.completions.create(
            **settings, stream=True, extra_body={"ignore_eos": True}
        )
        return (chunk.choices[0].delta.content or "" for chunk in chunks)

    whole, (pid,) = "".join(stream()), fleet.pids("base")
    parts = stream()
    start = next(filter(None, parts))
    os.kill(pid, signal.SIGSTOP)
    copy_over(files.home / "v1", files.loras / "red")
    os.kill(pid, signal.SIGKILL)
    assert start + "".join(parts) == whole
    assert fleet.load("base")["resumes"] == 1 and ask(fleet, "red") == files.reply("v1")
