"""The console's routes on the real API object, with API keys on and no Ray."""

import re
from urllib.parse import urljoin

import pytest
from fastapi.testclient import TestClient

from serve_app.config import DEFAULT_KEYS_ENV, FleetConfig
from serve_app.ingress import build_api


@pytest.fixture(params=["", "/llm"])
def client(request, monkeypatch):
    monkeypatch.setenv(DEFAULT_KEYS_ENV, "sk-4f1d9c0b7a")
    api = build_api(FleetConfig(models={"chat": {"kind": "chat", "source": "org/model"}}))
    return TestClient(api, f"http://127.0.0.1{request.param}/", root_path=request.param)


def test_a_browser_lands_on_the_console_without_a_key(client):
    page = client.get("/", headers={"Accept": "text/html,*/*;q=0.8"})
    assert page.status_code == 200
    assert page.url == f"{client.base_url}index"
    assert "default-src 'none'" in page.headers["content-security-policy"]


def test_other_clients_still_need_the_key(client):
    assert client.get("/").status_code == 401
    assert client.get("/plan", headers={"Accept": "text/html"}).status_code == 401


def test_every_file_that_the_page_needs_is_served(client):
    page = client.get("/index")
    wanted = [urljoin(str(page.url), to) for to in re.findall(r'(?:src|href)="(.+?)"', page.text)]
    types = {}
    while wanted:
        url = wanted.pop()
        assert url.startswith(f"{client.base_url}console/")
        file = client.get(url).raise_for_status()
        types[url.rpartition("/")[2]] = file.headers["content-type"].partition(";")[0]
        wanted += [urljoin(url, to) for to in re.findall(r'from "(.+?)";', file.text)]
    assert types["ring.js"] == "text/javascript"
    assert types["base.css"] == "text/css"


@pytest.mark.parametrize("name", ["missing.js", "index.html", "..%2Fingress.py"])
def test_no_other_file_is_served(client, name):
    assert client.get(f"/console/{name}").status_code == 404


def test_without_a_key_every_name_has_the_same_page(client):
    known, unknown = (client.get(f"/models/{name}/index") for name in ("chat", "nobody"))
    assert (known.status_code, known.text) == (unknown.status_code, unknown.text)
    assert "<title>Fleetserve</title>" in known.raise_for_status().text
