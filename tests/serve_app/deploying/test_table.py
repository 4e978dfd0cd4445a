"""What one deploy does to a running fleet, and what the ingress then says and routes."""

import json
import shutil

import pytest
from ray.serve.config import HTTPOptions

from deployments.errors import LoadError
from deployments.sizing.shares import PlanError
from serve_app import graph, ray_private
from serve_app.config import ConfigError
from serve_app.deploying import table as tables
from serve_app.deploying.changes import list_changes
from serve_app.deploying.table import FleetTable, RunningFleet, next_table
from serve_app.local import apply
from serve_app.planning import model_needs
from serve_app.planning.nodes import described_cluster
from serve_app.ray_private import DeploymentState
from serve_app.routing.health import judge
from tests.support.planning import GIB

FAILED = "deployments.errors.LoadError: /models/new/weights.bin is cut short"


@pytest.fixture(autouse=True)
def one_large_gpu(monkeypatch):
    monkeypatch.setattr(tables, "live_cluster", lambda _: described_cluster(1, 80 * GIB))


@pytest.fixture
def model(shelf):
    return lambda size, **more: {"kind": "chat", "source": str(shelf[size]), **more}


def deploy(models, over=None, states=None, runtime_env=None):
    """The table goes through JSON, as it does in Serve."""
    if over and states is None:
        states = {
            n: DeploymentState("HEALTHY", "", (m.version,)) for n, m in over.plan.models.items()
        }
    table = next_table({"models": models}, RunningFleet(runtime_env or {}, over, states))
    return FleetTable.model_validate(json.loads(table.model_dump_json()))


def actions(old, new):
    return {name: change.action for name, change in list_changes(old.plan, new.plan).items()}


@pytest.mark.parametrize(
    ("change", "action"),
    [
        ({}, "stay"),
        ({"replicas": {"min": 2, "max": 3}, "priority": 2, "latency_target_ms": 50}, "update"),
        ({"max_queue": 1, "deadline_ms": 9, "sampling": {"top_k": 3}, "aliases": ["x"]}, "update"),
        ({"revision": "v2"}, "restart"),
        ({"backend": "vllm"}, "restart"),
        ({"chat_template": "{{ messages }}"}, "restart"),
        ({"max_concurrency": 3}, "restart"),
    ],
)
def test_an_edit_touches_only_its_model(model, change, action):
    old = deploy({"a": model("1b"), "b": model("135m"), "c": model("135m")})
    new = deploy({"a": model("1b", **change), "b": model("135m"), "d": model("135m")}, old)
    assert actions(old, new) == {"a": action, "b": "stay", "c": "go", "d": "start"}


def test_new_files_or_a_new_environment_replace_a_model(shelf, tmp_path):
    models = {"a": {"kind": "chat", "source": str(shutil.copytree(shelf["135m"], tmp_path / "a"))}}
    old = deploy(models)
    assert actions(old, deploy(models, old, None, {"env_vars": {"A": "1"}})) == {"a": "restart"}
    (tmp_path / "a" / "model.safetensors").touch()
    assert actions(old, deploy(models, old)) == {"a": "restart"}


def test_a_running_model_keeps_its_commit_until_it_needs_a_load(hub, tiny_chat_folder, tmp_path):
    folder = shutil.copytree(tiny_chat_folder, tmp_path / "model")
    first = hub.push_folder("org/repo", folder)
    chat = {"kind": "chat", "source": "org/repo"}
    old = deploy({"a": chat})
    (folder / "README.md").write_text("new")
    second = hub.push_folder("org/repo", folder)
    for change, action, commit in [
        ({}, "stay", first),
        ({"max_queue": 1}, "update", first),
        ({"revision": "main"}, "restart", second),
    ]:
        new = deploy({"a": chat | change}, old)
        assert (actions(old, new), new.plan.models["a"].pin.commit) == ({"a": action}, commit)


def test_room_that_went_to_kv_is_taken_back_only_if_nothing_else_fits(model):
    old = deploy({"big": model("8b")})
    assert actions(old, deploy({"big": model("8b"), "new": model("1b")}, old))["big"] == "stay"
    new = deploy({"big": model("8b"), "new": model("8b")}, old)
    change = list_changes(old.plan, new.plan)["big"]
    assert "fits no other way" in change.detail and "the old one stops first" in change.detail
    assert actions(new, deploy({"big": model("8b")}, new)) == {"big": "stay", "new": "go"}


def test_a_replacement_takes_less_kv_if_that_lets_the_old_version_serve_meanwhile(model):
    old = deploy({"a": model("8b", gpu_fraction=0.5)})
    assert deploy({"a": model("8b")}, old).plan.models["a"].rollout == "surge"


def test_a_version_that_cannot_load_leaves_the_old_one_in_the_table(model):
    first = deploy({"a": model("135m")})
    second = deploy({"a": model("1b")}, first)
    states = {"a": DeploymentState("DEPLOY_FAILED", FAILED, (first.plan.models["a"].version,))}
    health = judge(second, states, None)
    assert health.serving["a"].spec == first.config.models["a"]
    assert (health.models["a"].status, health.models["a"].error) == ("healthy", None)
    assert health.models["a"].update_error == "weights.bin is cut short"
    assert actions(first, deploy({"a": model("135m")}, second, states)) == {"a": "stay"}
    assert actions(second, deploy({"a": model("1b")}, second, states)) == {"a": "restart"}


@pytest.mark.parametrize(
    ("status", "running", "starting", "is_updating"),
    [
        ("UPDATING", ["new"], [], True),
        ("UPSCALING", ["old"], ["new"], True),
        ("DOWNSCALING", ["old", "new"], [], True),
        ("UPSCALING", ["new"], ["new"], False),
        ("DOWNSCALING", [], [], False),
        ("DEPLOY_FAILED", ["old"], [], False),
    ],
)
def test_autoscaling_does_not_end_an_update(model, status, running, starting, is_updating):
    old = deploy({"a": model("135m")})
    new = deploy({"a": model("1b")}, old)
    versions = {"old": old.plan.models["a"].version, "new": new.plan.models["a"].version}
    state = DeploymentState(status, "", tuple(versions[each] for each in running))
    assert judge(new, {"a": state}, None).models["a"].is_updating == is_updating
    assert apply._is_updating({"a": details(status, running, starting)}, new) == is_updating


def test_apply_waits_for_a_first_replica_only_of_a_model_that_it_replaces(model):
    old = deploy({"a": model("135m"), "b": model("135m")})
    new = deploy({"a": model("1b"), "b": model("135m")}, old)
    loading = details("UPSCALING", [], ["new"])
    assert [apply._is_updating({name: loading}, new) for name in "ab"] == [True, False]


def details(status, running, starting):
    """Of a deployment, as Serve's REST API gives them."""
    return {
        "status": status,
        "target_version": "new",
        "replicas": [{"version": each} for each in running + starting],
        "num_running_replicas_at_target_version": running.count("new"),
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"temprature": 1}, "unknown key 'temprature'"),
        ({"replicas": {"min": 500}, "device": "cuda"}, "short"),
        ({"source": "/no/such/model"}, "does not exist"),
    ],
)
def test_a_refused_config_changes_nothing_and_is_named(model, change, cause):
    old = deploy({"a": model("135m")})
    new = deploy({"a": model("135m") | change, "b": model("135m")}, old)
    assert (new.plan, new.config) == (old.plan, old.config)
    assert cause in judge(new, {}, new.refusal).deploy_error
    assert deploy({"a": model("135m")}, new).refusal is None


def test_with_no_fleet_to_keep_a_refusal_is_raised(model):
    with pytest.raises(ConfigError):
        deploy({"a": model("135m", temprature=1)})


def test_under_kuberay_a_hub_outage_fails_the_build(model, monkeypatch):
    def unreachable(_):
        raise LoadError("the hub answered 503", transient=True)

    monkeypatch.setattr(model_needs, "read_shape", unreachable)
    models = {"a": model("135m", load_retries=0)}
    assert deploy(models).plan.failed == {"a": "the hub answered 503"}
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    with pytest.raises(PlanError, match="503"):
        deploy(models)


@pytest.mark.filterwarnings("ignore:The `metrics_interval_s`")
@pytest.mark.parametrize("broken", [None, "pin_version", "application_configs"])
def test_a_private_name_that_is_gone_means_a_full_restart_and_a_warning(model, monkeypatch, broken):
    from ray.serve._private.build_app import build_app
    from ray.serve._private.config import DeploymentConfig
    from ray.serve._private.deploy_utils import get_deploy_args

    monkeypatch.setattr(ray_private, "http_options", lambda: HTTPOptions(host="127.0.0.1"))
    monkeypatch.setattr(ray_private, "has_haproxy", lambda: False)
    monkeypatch.setattr(ray_private, "application_configs", dict)
    monkeypatch.setattr("ray.get_runtime_context", lambda: type("", (), {"get_job_id": str}))
    if broken:
        monkeypatch.delattr(ray_private, broken)
    built = build_app(graph.build({"models": {"a": model("135m")}}), name="fleet")
    for each in built.deployments:
        sent = get_deploy_args(
            each.name,
            each._replica_config,
            deployment_config=each._deployment_config,
            version="all",
        )
        version = DeploymentConfig.from_proto_bytes(sent["deployment_config_proto_bytes"]).version
        assert (version == "all") == bool(broken)
    assert bool(built.deployments[-1].user_config["warning"]) == bool(broken)


def test_a_deploy_beyond_loopback_needs_keys_or_consent(model):
    args, running = {"models": {"a": model("135m")}}, RunningFleet({}, host="fleet.example")
    with pytest.raises(ConfigError, match="allow_anonymous"):
        next_table(args, running)
    table = next_table(args | {"allow_anonymous": True}, running)
    assert table.config.allowed_hosts == ("fleet.example",)
