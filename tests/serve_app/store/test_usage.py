"""Usage that lasts: from a request, through the store, to `/usage` and the command."""

import asyncio
import csv
import io
import json

import pytest
from typer import Typer
from typer.testing import CliRunner

from serve_app.cli import usage as command
from serve_app.store import usage
from serve_app.store.errors import StoreUnavailable
from tests.support.stand_in_fleet import PROMPT_TOKENS, CountingReplica, model_on, serving, until
from tests.support.store import ANN, BOB, ROOT, locked, opened, serving_with

COUNTS = dict.fromkeys(
    ("requests", "errors", "prompt_tokens", "cached_tokens", "completion_tokens", "audio_seconds"),
    0,
)

pytestmark = pytest.mark.usefixtures("brisk_store", "named_keys")


def counts(requests):
    tokens = {"prompt_tokens": requests * PROMPT_TOKENS, "completion_tokens": requests * 3}
    return COUNTS | {"requests": requests, **tokens}


def ingress(store, *names, **args):
    models = (model_on(CountingReplica(name), name=name) for name in names)
    return serving_with(store, *models, clients={"root": {"admin": True}}, **args)


async def ask(http, key, model="chat"):
    body = {"model": model, "prompt": "Hi", "max_tokens": 3}
    (await http.post("/v1/completions", json=body, headers=key)).raise_for_status()


async def usage_of(http, key, **params):
    return (await http.get("/usage", headers=key, params=params)).raise_for_status().json()


async def test_usage_outlasts_a_restart_and_a_model_and_each_client_sees_its_own(
    store_arg, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(usage, "today", lambda: "2020-02-29")
        async with opened(store_arg) as store, ingress(store, "chat", "old") as http:
            for key, model in ((ANN, "chat"), (ANN, "old"), (BOB, "chat")):
                await ask(http, key, model)
            await http.api.state.fleet.post_counts()
            await http.api.state.usage.write()
    routes = {"either": {"models": {"chat": 1}}}
    async with opened(store_arg) as store, ingress(store, "chat", "new", routes=routes) as http:
        await ask(http, ANN, "either")
        for _ in ("before it is written", "and after"):
            own = await usage_of(http, ANN)
            await http.api.state.usage.write()
            assert own["models"] == {"chat": counts(2), "new": COUNTS, "old": counts(1)}
            (today,) = own["days"]
            assert today == {"day": today["day"], "client": "ann", "model": "chat", **counts(1)}
            routed = counts(1) | {"fallbacks": 0}
            assert own["routes"] == {"either": routed | {"models": {"chat": routed}}}
            assert "bob" not in json.dumps(own)
        everyone = await usage_of(http, ROOT, until="2020-02-29")
        rows = [(row["client"], row["model"]) for row in everyone["days"]]
        assert rows == [("ann", "chat"), ("ann", "old"), ("bob", "chat")]
        assert everyone["clients"]["bob"]["chat"] == counts(1)
        for params in ({"since": "May"}, {"since": "2020-03-01", "until": "2020-02-29"}):
            refusal = await http.get("/usage", headers=ANN, params=params)
            assert refusal.is_client_error and "since" in refusal.text


async def test_counts_are_added_once_across_a_lock_and_a_lost_answer(store, monkeypatch):
    write = store.write

    async def commit_and_fail(*args):
        await write(*args)
        raise StoreUnavailable("it does not answer")

    async with ingress(store, "chat") as http:

        async def ask_and_write(expected):
            await ask(http, ANN)
            await http.api.state.fleet.post_counts()
            await http.api.state.usage.write()
            assert (await usage_of(http, ANN))["models"]["chat"] == counts(expected)

        async with locked(store):
            await ask_and_write(1)
        await until(lambda: store.problem is None)
        with monkeypatch.context() as patch:
            patch.setattr(store, "write", commit_and_fail)
            await ask_and_write(2)
        await ask_and_write(3)
    async with ingress(store, "chat") as http:
        assert (await usage_of(http, ANN))["models"]["chat"] == counts(3)


async def test_without_a_store_the_counts_come_from_memory_and_days_are_refused():
    async with serving(model_on(CountingReplica("a"))) as http:
        await ask(http, ANN)
        own = await usage_of(http, ANN)
        assert (own["models"], own["days"]) == ({"chat": counts(1)}, None)
        assert (await http.get("/usage?since=2020-01-01", headers=ANN)).status_code == 503


async def test_the_command_prints_a_table_csv_or_json(tmp_path):
    (app := Typer()).command()(command.usage)
    async with opened(tmp_path) as store, ingress(store, "chat") as http:

        async def run(*flags):
            given = [str(http.base_url), "--api-key", ROOT["X-API-Key"], *flags]
            return await asyncio.to_thread(CliRunner().invoke, app, given)

        for key in (ANN, ANN, BOB):
            await ask(http, key)
        assert (await run()).stdout.splitlines()[-1].split()[:4] == ["Total", "3", "0", "15"]
        days = json.loads((await run("--json")).stdout)
        rows = list(csv.DictReader(io.StringIO((await run("--csv")).stdout)))
        assert rows == [{key: str(value) for key, value in row.items()} for row in days]
        assert [(row["client"], row["requests"]) for row in days] == [("ann", 2), ("bob", 1)]
        assert "Nothing was used" in (await run("--until", "2020-01-01")).stdout


def test_a_spreadsheet_reads_every_name_as_text():
    def cell(name):
        data = command.to_csv([{"day": "2020-02-29", "client": name, "model": name, **COUNTS}])
        assert data.startswith(b"\xef\xbb\xbf") != data.isascii()
        _, (_, client, model, *_) = csv.reader(io.StringIO(data.decode("utf-8-sig")))
        assert client == model
        return model

    for name in ("=1+1", "+a", "-a", "@SUM(1)", "\t=a", "007", "1e5", "1-2", "3:4", "MAR1", "true"):
        assert cell(name) == f"'{name}"
    for name in ("ann", "gpt-2", "4o", "marketing", "may", "zoë", 'a,"b"\nc', "a@b.org"):
        assert cell(name) == name
