"""No schema or regex may crash or stall the process that compiles it."""

import asyncio
import json
import os
import random
import subprocess
import sys

import pytest

from deployments.engine import grammar as grammar_module
from deployments.engine import grammar_sandbox
from deployments.engine.grammar_compiler import GrammarCompiler
from deployments.errors import InvalidRequest
from tests.support.byte_tokenizer import ByteTokenizer


@pytest.fixture
def compiler():
    compiler = GrammarCompiler(ByteTokenizer(), 257)
    yield compiler
    compiler.close()


def schema(value):
    return f"start: %json {json.dumps(value)}"


def reference_chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "integer"}}})


def array(most):
    return schema({"type": "array", "items": {"type": "integer"}, "maxItems": most})


async def test_the_sandbox_yields_to_the_model(compiler):
    await compiler.compile(array(3))
    pid = compiler._server.pid
    assert os.getpriority(os.PRIO_PROCESS, pid) == min(os.nice(0) + 5, 19)
    assert os.getsid(pid) == os.getsid(0) and os.getpgid(pid) != os.getpgid(0)


@pytest.mark.parametrize(
    "lark", [reference_chain(4000), array(2**31 - 1), array(65535)], ids=["stack", "heap", "panic"]
)
async def test_a_grammar_that_crashes_the_compiler_is_refused_and_tried_once(compiler, lark):
    with pytest.raises(InvalidRequest, match="too large or too deeply nested") as raised:
        await compiler.compile(lark)
    assert raised.value.code == "bad_grammar" and "panic" not in str(raised.value)
    assert not (await compiler.compile(array(3))).complete
    compiler._compile_in_sandbox = None
    with pytest.raises(InvalidRequest, match="too large"):
        await compiler.compile(lark)


async def test_large_honest_grammars_and_special_tokens_compile(compiler):
    properties = {f"p{i}": {"type": "string"} for i in range(300)}
    enum = schema({"enum": [f"name {i}" for i in range(3000)]})
    special = 'start: "a" <eos> | "b" <[256]>'
    for lark in (
        reference_chain(60),
        array(2000),
        schema({"properties": properties}),
        enum,
        special,
    ):
        assert not (await compiler.compile(lark)).banned().all()


async def test_an_invalid_grammar_names_its_fault(compiler):
    with pytest.raises(InvalidRequest, match="tea"):
        await compiler.compile(schema({"type": "tea"}))


async def test_the_sandbox_process_is_started_again_if_it_dies_and_ends_with_the_compiler(compiler):
    await compiler.compile(array(1))
    compiler._server.kill()
    compiler._server.wait()
    await compiler.compile(array(2))
    server = compiler._server
    compiler.close()
    assert server.poll() is not None


async def test_clients_take_turns(compiler):
    order = []

    async def compile_for(client, most):
        await compiler.compile(array(most), client)
        order.append(client)

    await asyncio.gather(*(compile_for("flood", i) for i in range(8)), compile_for("light", 9))
    assert order.index("light") <= 2


async def test_a_grammar_whose_masks_stay_slow_is_failed(compiler, monkeypatch):
    grammar = await compiler.compile("start: /a+/")
    clock = iter(range(10**6))
    monkeypatch.setattr(grammar_module.time, "thread_time", lambda: next(clock) / 20)
    with pytest.raises(InvalidRequest, match="too long for each token"):
        for _ in range(100):
            grammar.masks()
            grammar.accept(ord("a"))


def test_the_sandbox_imports_only_llguidance():
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); print(*sys.modules)"
    found = subprocess.check_output(
        [sys.executable, "-c", code, grammar_sandbox.__file__], text=True
    )
    assert not {"numpy", "torch", "deployments"} & set(found.split())


COUNTS = [0, 1, 2, 7, 300, 10**5, 2**31 - 1, 10**30]


def random_regex(rng, depth):
    if not depth:
        return rng.choice(["a", ".", "[ab]", r"\w", r"\p{L}", "", "(", "b|"])
    first, second = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    low, high = sorted(rng.choices(COUNTS, k=2))
    nesting = rng.choice([3, 200, 5000])
    return rng.choice([
        f"({first})*{second}", f"({first}|{second})", f"({first}){{{low},{high}}}",
        f"[ab]{{3}}({first}){{{high}}}", "(" * nesting + first + ")+" * nesting,
    ])  # fmt: skip


def random_schema(rng, depth):
    low, high = sorted(rng.choices(COUNTS, k=2))
    if not depth:
        return rng.choice([
            {"type": "string", "minLength": low, "maxLength": high},
            {"type": "string", "pattern": random_regex(rng, 2)},
            {"type": "number", "minimum": -high, "maximum": 1e308, "multipleOf": low or 1e-9},
            {"$ref": f"#/$defs/{rng.randrange(3)}"}, {"$ref": "#"}, {"const": [low]}, {},
        ])  # fmt: skip
    parts = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return rng.choice([
        {rng.choice(["allOf", "anyOf", "oneOf"]): parts * rng.choice([1, 20])},
        {"type": "array", "items": parts[0], "minItems": min(low, 300), "maxItems": min(high, 300)},
        {"type": "array", "prefixItems": parts, "minItems": low},
        {"properties": dict(enumerate(parts)), "required": ["0"], "additionalProperties": parts[0]},
    ])  # fmt: skip


async def fuzz(seed, count):
    """Compile random grammars and follow each for a few tokens. Returns how many were served."""
    rng, served = random.Random(seed), 0
    compiler = GrammarCompiler(ByteTokenizer(), 257)
    for _ in range(count):
        if rng.random() < 0.4:
            lark = f"start: /{random_regex(rng, 3)}/"
        else:
            definitions = {str(i): random_schema(rng, 1) for i in range(3)}
            lark = schema(random_schema(rng, rng.randrange(3)) | {"$defs": definitions})
        try:
            grammar = await compiler.compile(lark)
            for _ in range(20):
                if grammar.complete:
                    break
                grammar.masks(grammar.forced()[:4])
                grammar.accept(rng.choice((~grammar.banned()).nonzero()[0].tolist()))
            served += 1
        except InvalidRequest as error:
            assert "panic" not in str(error) and len(str(error)) < 400
    compiler.close()
    return served


def test_random_schemas_and_regexes_kill_nothing():
    """In a process of its own, which may grow by a gigabyte and compute for a minute."""
    code = f"""
import asyncio, psutil, resource, runpy
fuzz = runpy.run_path({__file__!r})["fuzz"]
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
print(asyncio.run(fuzz(seed=0, count=40)))
"""
    assert 8 <= int(subprocess.check_output([sys.executable, "-c", code])) < 40
