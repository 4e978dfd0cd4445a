"""Image URLs, against two hosts on loopback that the test starts."""

import asyncio
import gzip
import ssl
from types import SimpleNamespace

import pytest
from aiohttp import web

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Image
from serve_app.config import ConfigError, parse_args
from serve_app.http import image_loading, image_urls
from serve_app.http.app import apply_config
from tests.support.certificates import make_certificate
from tests.support.pictures import plain
from tests.support.stand_in_fleet import CountingReplica, model_on, serving

RED = plain("red")


async def answer(request):
    request.app[SEEN].append(request)
    match request.path:
        case "/redirect":
            return web.Response(status=302, headers={"Location": request.query["to"]})
        case "/loop":
            return web.Response(status=307, headers={"Location": "loop", "Set-Cookie": "a=b"})
        case "/gzip":
            return web.Response(body=gzip.compress(RED), headers={"Content-Encoding": "gzip"})
        case "/page":
            return web.Response(text="<!DOCTYPE html>private")
        case "/red":
            return web.Response(body=RED)
        case "/missing":
            return web.Response(status=404, text="private")
    response = web.StreamResponse()
    response.content_length = {"/declared": 2**30, "/cut": 999}.get(request.path)
    await response.prepare(request)
    for _ in range({"/long": 33, "/slow": 500}.get(request.path, 0)):
        await response.write(bytes(2**20 if request.path == "/long" else 1))
        await asyncio.sleep(0.01 if request.path == "/slow" else 0)
    request.transport.close()
    return response


SEEN = web.AppKey("seen", list)


@pytest.fixture
async def start_host():
    runners = []

    async def start(tls=None):
        app = web.Application()
        app[SEEN] = []
        app.router.add_get("/{path}", answer)
        runners.append(runner := web.AppRunner(app, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        name = f"{'localhost' if tls else '127.0.0.1'}:{runner.addresses[0][1]}"
        return SimpleNamespace(name=name, url=f"http{'s' * bool(tls)}://{name}", seen=app[SEEN])

    yield start
    for runner in runners:
        await runner.cleanup()


@pytest.fixture
async def fleet():
    replica = CountingReplica("a")
    async with serving(model_on(replica)) as http:

        async def ask(*urls, **fields):
            parts = [{"type": "image", "source": {"type": "url", "url": url}} for url in urls]
            sent = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
            return await http.post("/v1/messages", json=sent | fields)

        def allow(*hosts):
            apply_config(http.api, parse_args({"models": {}, "image_hosts": hosts}))

        yield SimpleNamespace(ask=ask, allow=allow, requests=replica.requests)


async def test_only_a_listed_host_is_asked_and_the_list_is_live(fleet, start_host, monkeypatch):
    listed, other = await start_host(), await start_host()
    refusal = await fleet.ask(f"{listed.url}/red")
    assert refusal.status_code == 400 and "Send it as a data URL" in refusal.text
    fleet.allow(listed.name)
    assert "not among" in (await fleet.ask(f"{listed.url}/red", f"{other.url}/red")).text
    assert not listed.seen

    for variable in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(variable, other.url)
    urls = f"{listed.url}/red?signed=a%2Fb", f"HTTP://{listed.name}/redirect?to=/red"
    (await fleet.ask(*urls)).raise_for_status()
    assert fleet.requests.pop().prompt.images == [Image(RED)] * 2
    assert "/red?signed=a%2Fb" in [each.raw_path for each in listed.seen]

    for path, words in [
        (f"redirect?to={other.url}/red", "was redirected to '127.0.0.1', port"),
        (f"redirect?to=//{listed.name}@{other.name}/red", "not among"),
        (f"redirect?to=ftp://{listed.name}/red", "no http or https URL"),
        (f"redirect?to={listed.url}x", "malformed"),
        ("loop", "redirected more than 5 times"),
        ("gzip", "Content-Encoding"),
        ("page", "is a web page"),
        ("missing", "answered 404"),
        ("declared", "over the limit of 32 MiB"),
        ("long", "over the limit of 32 MiB"),
        ("cut", "cut short"),
    ]:
        refusal = await fleet.ask(f"{listed.url}/{path}")
        assert (refusal.status_code, words in refusal.text) == (400, True), refusal.text
        assert "private" not in refusal.text
    assert not other.seen and not fleet.requests
    assert not any("Cookie" in each.headers for each in listed.seen)


async def test_a_slow_host_runs_into_the_deadline_or_the_time_limit(fleet, start_host, monkeypatch):
    host = await start_host()
    fleet.allow("127.0.0.1")
    assert (await fleet.ask(f"{host.url}/slow", deadline_ms=50)).status_code == 504
    monkeypatch.setattr(image_loading, "FETCH_TIMEOUT_S", 0.05)
    assert "not fetched within 0.05 s" in (await fleet.ask(f"{host.url}/slow")).text


async def test_https_needs_a_trusted_certificate(fleet, start_host, tmp_path, monkeypatch):
    files = make_certificate(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(files["ssl_certfile"], files["ssl_keyfile"])
    host = await start_host(tls)
    fleet.allow(host.name)
    assert "certificate is not trusted" in (await fleet.ask(f"{host.url}/red")).text
    monkeypatch.setenv("SSL_CERT_FILE", files["ssl_certfile"])
    monkeypatch.setattr(image_urls, "_tls", image_urls._tls.__wrapped__)
    (await fleet.ask(f"{host.url}/red")).raise_for_status()


def test_a_url_is_matched_by_its_host_and_port_alone():
    """Nothing is fetched here."""
    hosts = ["Pics.Test", "*.cdn.test:443", "[::1]:81", "xn--bcher-kva.test"]
    for url in (
        *("http://PICS.test./a", "https://pics.test:8443", "https://a.b.cdn.test/a"),
        *("http://[::1]:81/a", "http://bücher.test/ä b"),
    ):
        assert image_urls.allowed_url(url, hosts, "").scheme.startswith("http")
    for url in (
        *("http://pics.test.other.test", "http://xpics.test", "http://pics.test@other.test"),
        *("http://other.test#@pics.test", "http://other.test\\@pics.test", "http://a:b@pics.test"),
        *("http://a.cdn.test", "https://cdn.test", "https://xcdn.test", "http://[::1]"),
        *("file://pics.test/a", "//pics.test/a", "http://pics.test:99999", "http://pics.test:x"),
    ):
        with pytest.raises(InvalidRequest):
            image_urls.allowed_url(url, hosts, "")


@pytest.mark.parametrize("entry", ["*", "https://pics.test", "pics.test/a", "pics.test:0", ""])
def test_an_entry_that_is_no_host_is_refused_with_the_forms_that_work(entry):
    with pytest.raises(ConfigError, match=r"args\.image_hosts: .* as in example\.com"):
        parse_args({"models": {}, "image_hosts": [entry]})
