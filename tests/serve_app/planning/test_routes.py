"""What a plan refuses of `args.routes`."""

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.config import ConfigError, parse_args
from tests.support.fleet import document_for

EMBEDDER = {"kind": "embedding", "source": "org/vectors"}
MODELS = {
    "a": {"kind": "chat", "source": "org/a", "aliases": ["old"], "adapters": {"shop": "org/shop"}},
    "b": {"kind": "chat", "source": "org/b"},
    "gpt": {"kind": "gpt", "source": "org/gpt"},
    "e": EMBEDDER,
    "small": EMBEDDER | {"quantization": "int8", "backend": "onnx", "revision": "main"},
    "other": EMBEDDER | {"source": "org/other"},
    "tuned": EMBEDDER | {"revision": "v2"},
    "prompted": EMBEDDER | {"prompts": {"query": "q: "}},
}


def test_members_may_be_aliases_adapters_routes_and_builds_of_one_embedder():
    routes = {
        "prod": {"models": {"old": 0.9, "inner": "0.1", "b": 0}, "fallback": ["shop"]},
        "inner": {"models": ["b", "shop"]},
        "org/vectors": {"models": {"e": 1}, "fallback": ["small"]},
    }
    config = parse_args({"models": MODELS, "routes": routes})
    assert config.routes["inner"].models == {"b": 1, "shop": 1}
    assert config.model_validate(config.model_dump(mode="json")) == config  # as an ingress gets it


@pytest.mark.parametrize(
    ("routes", "cause"),
    [
        ({"r": {"models": ["r"]}}, "cycle: r -> r"),
        ({"r": {"models": ["a"], "fallback": ["s"]}, "s": {"models": ["r"]}}, "r -> s -> r"),
        ({"r": {"models": {"a": 1, "c": 0}}}, "'r' names 'c', which is no model"),
        ({"r": {"models": ["shop"], "fallback": ["s"]}, "s": {"models": ["gpt"]}}, "mixes kinds"),
        (
            {"r": {"models": ["e", "other"]}},
            "cannot be compared: 'e' and 'other' differ in `source`",
        ),
        ({"r": {"models": ["e"], "fallback": ["tuned"]}}, "differ in `revision`"),
        ({"r": {"models": ["e", "prompted"]}}, "differ in `prompts`"),
        ({"old": {"models": ["b"]}}, "'old' is taken by the model 'a'"),
        ({"a b": {"models": ["b"]}}, "may hold only"),
        ({"r": {"models": {"a": 0}}}, "r.models: needs a model with a weight above 0"),
        ({"r": {"models": {"a": -1}}}, "r.models.a: Input should be greater than or equal to 0"),
        ({"r": {"models": {"a": "90%"}}}, "r.models.a: Input should be a valid number"),
        ({"r": {"models": ["a"], "fallbacks": []}}, "the nearest valid key is 'fallback'"),
    ],
)
def test_a_wrong_route_is_refused_with_its_cause(routes, cause):
    with pytest.raises(ConfigError, match=f"^args.routes.*{cause}"):
        parse_args({"models": MODELS, "routes": routes})


def test_plan_looks_for_a_member_in_a_folder_of_adapters(tmp_path):
    (tmp_path / "loras" / "shop").mkdir(parents=True)
    models = {"a": {"kind": "chat", "source": "org/a", "adapters": "loras"}}
    document = document_for(models, routes={"r": {"models": ["shop", "shoe"]}})
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(document))
    result = CliRunner().invoke(app, ["plan", str(path)])
    assert result.exit_code == 1 and "'r' names 'shoe'" in result.output
