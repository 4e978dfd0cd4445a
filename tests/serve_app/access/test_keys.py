"""What is a key, what an edit of the keys does, and which deploys are refused."""

import base64
import random
import uuid

import pytest
from starlette.datastructures import Headers

from serve_app.access.api_keys import ApiKeys, check_access
from serve_app.access.key_form import why_no_key
from serve_app.access.keys_file import Keys
from serve_app.config import DEFAULT_KEYS_ENV, ConfigError, parse_args

A, B, C = "sk-4f1d9c0b7a", "sk-e82a66d013", "sk-90bb27c5fe"
LIMITED = {"search": {"max_concurrency": 1}}
STRAYS = [
    *("---", "[keys]", "=======", "-" * 40, "_" * 20, "keys:", "b:", "b: REVOKED", "b: # leaked"),
    *("a: ${KEY_A}", 'a: "${API_KEY_4f1d9c0b7a}"', "a: {{ key }}", "a: <your-api-key-here>"),
    *("a: your-api-key-here", "CHANGE_ME_BEFORE_DEPLOY", "ChangeMeBeforeDeploy2026", "a: null"),
    *("sk-xxxxxxxxxxxxxxxxxxxxxxxx", "sk-4f1d9c0b7a...", "sk-…", "Production-keys-2026"),
    *("These are the keys of March", "2026-12-30T10:00:00Z", str(uuid.UUID(int=0)), '""', ","),
    *("https://wiki.example/4f1d9c0b7a", "ann@example.com", "<<<<<<< HEAD", ">>>>>>> 4f1d9c0b7a12"),
    *(f"REVOKED {C}", f"- {C}", f"KEY={C}", f"a: [{C}]", f"a: {C}, TODO", f"{C};", f"“{C}”"),
    *(f"{C} (old)", f'"{C}', f"a: b: {C}", "a: clé-4f1d9c0b7a"),
]


def made_as_people_do(rng):
    data = rng.randbytes(rng.choice([24, 32, 48]))
    return rng.choice(
        [
            data.hex(),
            data[:16].hex().upper(),
            base64.b64encode(data).decode(),
            base64.b64encode(data[:16]).decode(),
            str(uuid.UUID(bytes=data[:16], version=4)),
            "sk-proj-" + base64.urlsafe_b64encode(data).decode().rstrip("="),
        ]
    )


def read(text, clients=()):
    keys = Keys(clients)
    keys.read(text, "the file")
    keys.refuse_slips({})
    return keys


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys").write_text(f"search: {A}\nops: {B}\n")
    return tmp_path / "keys"


def config(path=None, **args):
    return parse_args({"models": {}, **({"api_keys_file": str(path)} if path else {}), **args})


async def name_of(keys, key):
    return await keys.name_of(Headers(raw=[(b"x-api-key", key.encode())]))


@pytest.mark.parametrize(
    ("line", "names"),
    [
        (f"{A}  # from March", {A: ""}),
        (f'"{A}"', {A: ""}),
        (f"{A},{B}", {A: "", B: ""}),
        (f"'{A}', \"{B},#!\",", {A: "", f"{B},#!": ""}),
        (f"games: {A}, {B}", {A: "games", B: "games"}),
        (f"games: {A}, ann: {B}", {A: "games", B: "ann"}),
        (f'"ann" :\t"{A}", {B} # old', {A: "ann", B: "ann"}),
        (f"ann:\xa0{A}", {A: "ann"}),
        (f"bob:{A}", {A: "bob"}),
        (f"id:{A}", {f"id:{A}": ""}),
        (f"{A}\nann: {A}", {A: "ann"}),
        (f"# old\u2028{A}", {}),
    ],
)
def test_a_line_gives_the_keys_that_it_lists_and_no_other(line, names):
    keys = read(f"# staff\r\n\r\n  {line} \r\n", clients=["bob"])
    assert (keys.names, keys.refusals) == (names, {})


@pytest.mark.parametrize("line", STRAYS)
def test_a_stray_line_is_named_and_grants_nothing(line):
    keys = read(f"{A}\n{line}\nann: {B}")
    assert keys.names == {A: "", B: "ann"}
    assert list(keys.refusals) == ["line 2 of the file"] and C not in str(keys.refusals)


@pytest.mark.parametrize(
    "lines", [f"ann: {B}\nbob: {B}", f"ann:\n  {B}", f"serach: {B}\nSearch: {C}"]
)
def test_lines_that_could_free_a_key_of_its_limits_grant_nothing(lines):
    keys = read(f"{lines}\n{A}", clients=["search"])
    assert (keys.names, len(keys.refusals)) == ({A: ""}, 2)


def test_the_keys_that_people_make_are_keys():
    rng = random.Random(0)
    assert [key for _ in range(3000) if why_no_key(key := made_as_people_do(rng))] == []


@pytest.mark.parametrize("seed", range(40))
async def test_no_text_but_a_listed_key_opens_the_door(path, seed):
    rng, lines, listed = random.Random(seed), [], {}
    for _ in range(12):
        key, name = made_as_people_do(rng), rng.choice(["", "ann", "b.o-b"])
        line = (f"{name}: " if name else "") + rng.choice(["{}", '"{}"', "'{}',"]).format(key)
        if (form := rng.randrange(3)) == 0:
            listed[key] = name
            lines.append(line + rng.choice(["", " ", f" # {made_as_people_do(rng)} from March"]))
        else:
            lines.append(rng.choice(["#", "# "]) + line if form == 1 else rng.choice(STRAYS))
    text = rng.choice(["\n", "\r\n"]).join(lines)
    path.write_text(text, rng.choice(["utf-8", "utf-8-sig"]))
    words = text.split()
    tries = {"", text, *lines, *words, *(word.strip("\"',#:") for word in words)}
    tries |= {changed for key in listed for changed in (key[1:], key[:-1], key.swapcase(), key)}
    for keys in (ApiKeys(config(path), {}), ApiKeys(config(), {DEFAULT_KEYS_ENV: text})):
        found = {each: await name_of(keys, each) for each in tries}
        assert {key: name for key, name in found.items() if name is not None} == listed


@pytest.mark.parametrize(
    ("edit", "left", "cause"),
    [
        (b"", [], "holds no key"),
        (None, [], "No such file"),
        (f"search: {A}".encode("utf-16"), [], "UTF-8"),
        (f"# r\xe9voqu\xe9: {A}\nops: {B}\n---".encode("latin-1"), [B], "line 3"),
        (f"serach: {A}\nops: {B}".encode(), [B], "limits of client 'search'"),
    ],
)
async def test_a_revocation_waits_for_no_repair_and_no_restart(path, edit, left, cause):
    settings, good = config(path, clients=LIMITED), path.read_bytes()
    running = ApiKeys(settings, {})
    path.unlink() if edit is None else path.write_bytes(edit)
    for keys in (running, ApiKeys(settings, {})):
        assert [key for key in (A, B, "") if await name_of(keys, key) is not None] == left
        assert cause in keys.problem and A not in keys.problem and str(path) not in keys.problem
    path.write_bytes(good)
    assert (await name_of(running, A), running.problem) == ("search", None)


async def test_a_key_that_loses_its_name_does_not_lose_its_limits(path):
    keys = ApiKeys(settings := config(path, clients=LIMITED), {})
    path.write_text(f"{A}\n{B}")
    for each in (keys, ApiKeys(settings, {}, replacing=keys)):
        assert [await name_of(each, key) for key in (A, B)] == [None, ""]
        assert not each.is_admin("")


async def test_an_ingress_that_lacks_the_deploys_variable_lets_nobody_in():
    assert await name_of(ApiKeys(config(), {}, required=True), "") is None


def test_a_key_without_a_name_is_an_admin_only_while_no_key_has_one():
    def is_admin(text):
        return ApiKeys(config(), {DEFAULT_KEYS_ENV: text}).is_admin("")

    assert is_admin(A) and not is_admin(f"{A}, ann: {B}")


@pytest.mark.parametrize(
    ("args", "variable", "context", "cause"),
    [
        ({}, "", {}, "is set, and holds no key"),
        ({}, "secret", {}, "line 1 of FLEETSERVE_API_KEYS"),
        ({"api_keys_env": "UNSET"}, None, {}, "UNSET is not set"),
        ({"api_keys_file": "/absent"}, A, {}, "No such file.*/absent"),
        ({"api_keys_file": None}, None, {}, "api_keys_file: has no value"),
        ({"clients": {"search": {"models": None}}}, f"search: {A}", {}, "models: has no value"),
        ({"clients": LIMITED, "allow_anonymous": True}, None, {}, "without API keys"),
        ({"clients": {"serach": {}}}, f"search: {A}, x: {B}", {}, "the nearest is 'search'"),
        ({}, None, {"running": config()}, "drops the fleet's API keys"),
        ({"clients": LIMITED}, A, {"running": config("/keys", clients=LIMITED)}, "has that name"),
        ({}, None, {"host": "0.0.0.0"}, "allow_anonymous"),
        ({}, None, {"host": "fleet.example"}, "beyond loopback"),
    ],
)
def test_a_deploy_that_would_open_the_fleet_or_lift_a_limit_is_refused(
    args, variable, context, cause
):
    env = {} if variable is None else {DEFAULT_KEYS_ENV: variable}
    with pytest.raises(ConfigError, match=cause):
        check_access(config(**args), env=env, **({"host": "127.0.0.1"} | context))


def test_what_is_meant_is_deployed(path):
    assert not check_access(config(), "::1", {})
    assert not check_access(config(allow_anonymous=True), "0.0.0.0", {}, running=config(path))
    path.write_text(f"# search: {A}\n{B}")
    assert check_access(config(path, clients=LIMITED), "0.0.0.0", {})
    path.write_text(B)
    assert check_access(same := config(path, clients=LIMITED), "0.0.0.0", {}, running=same)


def test_the_keys_files_that_the_releases_documented_open_whole():
    text = f'# staff\nsearch: {A}\nsearch: {B}   # from March\ngames: "{C}", "sk-17c3a4d8e0"\n'
    assert read(text + "sk-5d20f7e91c\n").names == {
        **{A: "search", B: "search", C: "games"},
        **{"sk-17c3a4d8e0": "games", "sk-5d20f7e91c": ""},
    }
