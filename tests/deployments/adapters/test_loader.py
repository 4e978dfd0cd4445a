"""Adapters on a real engine while they are loaded, evicted and replaced."""

import asyncio
import json
import random
import shutil
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from deployments import LLM
from deployments.adapters import loader, pool
from deployments.adapters.listing import Listing
from deployments.backends.loading import load_model
from deployments.errors import AdapterRefused, InvalidRequest, Unavailable
from deployments.protocol.messages import AdapterRef, Conversation, GenerateRequest
from deployments.text.model import TextModel
from tests.support.adapters import copy_over, cut_short, edit_config, save_lora
from tests.support.models import cpu_share, plain_greedy
from tests.support.planning import spec
from tests.support.stand_in_fleet import until

PROMPT, TOKENS = list(range(10, 50)), 6
VERSIONS = 8


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(loader, "SETTLE_S", 0.02)
    monkeypatch.setattr(loader, "COPY_WAIT_S", 0.1)
    monkeypatch.setattr(loader, "WATCH_PERIOD_S", 0.02)
    monkeypatch.setattr(pool, "HOT_S", 0.02)
    monkeypatch.setattr(pool, "PATIENCE_S", 0.02)


@pytest.fixture(scope="module")
def versions(base, tmp_path_factory):
    """Each one's folder, and peft's reply. Three fit the pool."""
    home = tmp_path_factory.mktemp("versions")
    models = {
        home / str(i): save_lora(base, home / str(i), i, r=36, lora_alpha=72)
        for i in range(VERSIONS)
    }
    replies = {folder: plain_greedy(model, PROMPT, TOKENS) for folder, model in models.items()}
    assert len({tuple(each) for each in replies.values()}) == VERSIONS
    return list(replies.items())


@pytest.fixture
def replica(base):
    models = []

    def start():
        own, share = spec(base.name_or_path, adapter_memory="1MiB"), cpu_share()
        models.append(TextModel(load_model(own, [share]).model, own, share))
        return models[-1]

    yield start
    for model in models:
        model.engine.close()
        model.adapters.close()


def request(folder, **fields):
    adapter = folder and AdapterRef(folder.name, str(folder))
    fields = {"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": True} | fields
    return GenerateRequest(sampling={"temperature": 0}, adapter=adapter, **fields)


async def reply(model, folder, **fields):
    return list((await model.complete(request(folder, **fields))).token_ids)


@pytest.mark.parametrize("seed", range(2))
async def test_no_answer_comes_from_the_wrong_weights(base, replica, versions, tmp_path, seed):
    """A reply is that of the version which was there at its start, or of a later one."""
    model, rng = replica(), random.Random(seed)
    history = {tmp_path / name: [] for name in "abcdef"}
    is_whole, most_bytes = dict.fromkeys(history, True), 0

    async def install(folder):
        origin, expected = rng.choice(versions)
        is_whole[folder] = False
        if folder.exists() and rng.random() < 0.5:
            shutil.rmtree(folder) if rng.random() < 0.5 else cut_short(folder)
            await asyncio.sleep(rng.random() / 20)
        copy_over(origin, folder)
        history[folder].append(expected)
        assert await reply(model, folder) == expected
        is_whole[folder] = True

    async def ask(rng):
        nonlocal most_bytes
        for _ in range(15):
            if (folder := rng.choice([None, *history])) is None:
                assert await reply(model, None) == plain
                continue
            first = len(history[folder]) - (1 if is_whole[folder] else 2)
            assert await reply(model, folder) in history[folder][max(0, first) :]
            most_bytes = max(most_bytes, model.adapters.pool.used_bytes)

    loader.COPY_WAIT_S, plain = 60, plain_greedy(base, PROMPT, TOKENS)
    await asyncio.gather(*map(install, history))
    clients = asyncio.gather(*(ask(random.Random(100 * seed + i)) for i in range(8)))
    while not clients.done():
        await install(rng.choice(list(history)))
    await clients
    assert 2**19 < most_bytes <= 2**20
    assert not any(entry.users for entry in model.adapters.pool.entries.values())


async def test_kv_is_cached_by_content_and_by_client(replica, versions, tmp_path):
    model = replica()

    async def cached(folder, client=""):
        return (await model.complete(request(folder, client=client))).cached_tokens > 0

    copy_over(versions[0][0], twin := tmp_path / "twin")
    assert not await cached(None) and not await cached(versions[0][0])
    assert await cached(twin) and not await cached(twin, "other")
    edit_config(twin, lora_alpha=9)
    assert not await cached(twin)


async def test_a_reply_resumes_on_the_weights_that_it_began_with(replica, versions, tmp_path):
    (old, expected), (new, _), first = *versions[:2], replica()
    copy_over(old, tmp_path)
    async with aclosing(first.generate(request(tmp_path))) as deltas:
        digest = (await anext(deltas)).opening.adapter_digest
        copy_over(new, tmp_path)
        assert [t async for delta in deltas for t in delta.token_ids] == expected
    rest, second = {"adapter_digest": digest, "resume_ids": expected[:2]}, replica()
    assert await reply(second, tmp_path, **rest) == expected[2:]
    assert await reply(second, tmp_path) == versions[1][1]
    first.adapters.close()
    second.adapters.close()
    with pytest.raises(Unavailable, match="was replaced during this reply"):
        await reply(replica(), tmp_path, **rest)


async def test_a_half_copied_folder_is_not_served(replica, versions, tmp_path):
    model = replica()
    copy_over(versions[0][0], tmp_path)
    assert await reply(model, tmp_path) == versions[0][1]
    copy_over(versions[1][0], tmp_path)
    await until(lambda: len(model.adapters.pool.entries) == 2)  # with no request
    copy_over(versions[2][0], tmp_path)
    cut_short(tmp_path)
    assert await reply(model, tmp_path) == versions[1][1]
    with pytest.raises(AdapterRefused, match="cut short"):
        await reply(replica(), tmp_path)


async def test_faults_that_only_a_load_finds(base, replica, versions, tmp_path):
    model = replica()
    save_lora(base, tmp_path / "large", r=160)
    with pytest.raises(AdapterRefused, match="Raise the model's `adapter_memory`"):
        await reply(model, tmp_path / "large")
    save_lora(base, tmp_path / "diverged")
    tensors = load_file(file := tmp_path / "diverged" / "adapter_model.safetensors")
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, file)
    with pytest.raises(AdapterRefused, match="not finite"):
        await reply(model, tmp_path / "diverged")
    assert await reply(model, versions[0][0]) == versions[0][1]


async def test_weights_in_a_pickle(replica, versions, tmp_path):
    copy_over(versions[0][0], tmp_path)
    torch.save(
        load_file(file := tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin"
    )
    file.unlink()
    assert await reply(replica(), tmp_path) == versions[0][1]


async def test_its_own_template_and_end_tokens(replica, versions, tmp_path):
    model, (origin, expected) = replica(), versions[0]
    copy_over(origin, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": expected[2]}))
    stopped = await reply(model, tmp_path, ignore_eos=False)
    assert stopped == expected[: expected.index(expected[2]) + 1]
    asked = request(tmp_path, prompt=Conversation([{"role": "user", "content": "Hi"}]), echo=True)
    assert (await model.complete(asked)).opening.prompt_text == "Q: Hi A:"
    assert "Q:" not in (await model.complete(replace(asked, adapter=None))).opening.prompt_text
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|new_end|>"}')
    with pytest.raises(AdapterRefused, match="not in the base model's vocabulary"):
        await reply(model, tmp_path)


def test_in_process(base, versions):
    with LLM(base.name_or_path, adapters=str(versions[0][0].parent)) as llm:
        prompt = llm._model.tokenize(Conversation([{"role": "user", "content": "Hi"}]))
        expected = plain_greedy(
            PeftModel.from_pretrained(deepcopy(base), versions[1][0]), prompt, 6
        )
        assert llm.generate("Hi", None, 6, 0, adapter="1").tokens == expected
        assert llm.generate("Hi", None, 6, 0).tokens != expected
        with pytest.raises(InvalidRequest, match="not among"):
            llm.generate("Hi", adapter="missing")


async def test_one_from_the_hub_is_held_to_its_commit(base, replica, versions, hub):
    hub.push_folder("org/lora", versions[0][0])
    listed = Listing(spec(base.name_or_path)).scan({"ours": "org/lora", "typo": "org/missing"})
    assert listed["ours"].is_served and "nor on the hub" in listed["typo"].fault
    hub.push_folder("org/lora", versions[1][0])
    shutil.rmtree(hub.cache)  # as on another node
    answer = await replica().complete(replace(request(None), adapter=listed["ours"].ref))
    assert list(answer.token_ids) == versions[0][1]
