"""A fleet without keys answers its own host names, and no foreign page."""

import pytest

from tests.support.stand_in_fleet import CountingReplica, model_on, serving

SETTINGS = {"allowed_hosts": ["Fleet.example", "*.svc"], "cors_origins": ["https://game.example"]}
OWN = [
    {},
    {"Host": "localhost:9", "Origin": "http://localhost:9"},
    {"Host": "[::1]:8000"},
    {"Host": "fleet.example."},
    {"Host": "fleet.default.svc:8000"},
    {"Origin": "https://fleet.example"},
    {"Origin": "https://game.example", "Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
]
FOREIGN = [
    {"Host": "foreign.example"},
    {"Host": "foreign.example", "Origin": "http://foreign.example"},
    {"Host": "localhost.foreign.example"},
    {"Host": "127.0.0.1.foreign.example"},
    {"Host": "192.0.2.1"},
    {"Origin": "https://foreign.example"},
    {"Origin": "null"},
    {"Host": "localhost:8000", "Origin": "http://localhost:3000"},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
]


async def statuses(http, headers):
    reply = await http.post(
        "/v1/completions", content='{"prompt":"x","max_tokens":1}', headers=headers
    )
    return {reply.status_code, (await http.get("/live", headers=headers)).status_code}


async def test_without_keys_only_its_own_names_and_pages_are_answered():
    async with serving(model_on(CountingReplica("a")), **SETTINGS) as http:
        for status, cases in ((200, OWN), (403, FOREIGN)):
            for headers in cases:
                assert await statuses(http, headers) == {status}, headers


@pytest.mark.parametrize(("host", "status"), [("192.0.2.1:8000", 200), ("foreign.example", 403)])
async def test_an_anonymous_fleet_answers_any_address_but_not_any_name(host, status):
    async with serving(model_on(CountingReplica("a")), allow_anonymous=True) as http:
        assert await statuses(http, {"Host": host}) == {status}


async def test_with_keys_any_name_is_answered(monkeypatch):
    monkeypatch.setenv("FLEETSERVE_API_KEYS", "sk-4f1d9c0b7a")
    async with serving(model_on(CountingReplica("a"))) as http:
        assert await statuses(http, {"Host": "any.example", "X-API-Key": "sk-4f1d9c0b7a"}) == {200}
