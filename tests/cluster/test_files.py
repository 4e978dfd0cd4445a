"""The files in cluster/ pass the schemas and parsers of the tools that read them, and agree."""

import ipaddress
import json
import re
from pathlib import Path

import dockerfile
import kubernetes_validate
import promql_parser
import pytest
import ray
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from ray.autoscaler._private.docker import docker_start_cmds
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import validate_config
from ray.serve.schema import ServeDeploySchema

from deployments.sizing.model_shape import from_config
from serve_app.autoscaling.demand import Timing
from serve_app.config import fleet_application, parse_args
from serve_app.planning.model_needs import size_model
from serve_app.planning.nodes import declared_cluster
from serve_app.planning.planner import plan_sized
from serve_app.telemetry.request_metrics import COUNTERS
from tests.support.planning import CONFIGS, llama

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "cluster"
SERVE_CONFIG = yaml.safe_load((FOLDER / "config.yaml").read_text())
FLEET = parse_args(fleet_application(SERVE_CONFIG)["args"])
CLAIM, SERVICE = yaml.safe_load_all((FOLDER / "rayservice.yaml").read_text())
RAY_CLUSTER = SERVICE["spec"]["rayClusterConfig"]


def test_the_serve_config_is_valid():
    ServeDeploySchema.model_validate(SERVE_CONFIG)
    application = fleet_application(SERVE_CONFIG)
    Timing(**application["autoscaling_policy"]["policy_kwargs"])
    shipped = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert SERVE_CONFIG["controller_options"] == shipped["controller_options"]
    assert yaml.safe_load(SERVICE["spec"]["serveConfigV2"]) == SERVE_CONFIG


def test_models_of_those_sizes_fit_the_declared_cluster():
    shapes = {
        "chat": llama(5120, 40, 40, 8, 17408, 151936, 40960, model_type="qwen3", head_dim=128),
        "reranker": CONFIGS["qwen3"],
        "action": llama(896, 24, 14, 2, 4864, 151936, model_type="qwen2", tie_word_embeddings=True),
        "gpt": CONFIGS["gpt2"] | {"n_embd": 1280, "n_layer": 36, "n_head": 20},
    }
    cluster = declared_cluster(FLEET.cluster)
    sized = [
        size_model(n, spec, from_config(shapes[n]), cluster) for n, spec in FLEET.models.items()
    ]
    plan = plan_sized(sized, cluster)
    assert plan.models["chat"].label_selector == {"gpu": "in(l40s)"}
    for model in plan.models.values():
        assert (model.share.device, model.notes) == ("cuda", ())
        assert model.max_replicas > 2


def workers(node_types):
    return [
        (each["max_workers"], each["resources"]["CPU"], each["resources"]["GPU"], each["labels"])
        for each in node_types.values()
        if each["resources"].get("GPU")
    ]


DECLARED = [(group.count, group.cpus, group.gpus, group.labels) for group in FLEET.cluster.nodes]


def test_the_vm_config_passes_rays_schema_and_matches_the_declared_cluster():
    config = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    validate_config(config)
    assert workers(config["available_node_types"]) == DECLARED


def test_the_vms_name_their_image_and_admit_only_a_private_network_to_the_api():
    config = yaml.safe_load((FOLDER / "aws.yaml").read_text())
    assert all(each["node_config"]["ImageId"] for each in config["available_node_types"].values())
    (rule,) = config["provider"]["security_group"]["IpPermissions"]
    assert rule["FromPort"] == rule["ToPort"] == SERVE_CONFIG["http_options"]["port"]
    assert all(ipaddress.ip_network(each["CidrIp"]).is_private for each in rule["IpRanges"])


def test_ray_up_mounts_its_files_in_the_home_of_the_images_user():
    commands = dockerfile.parse_file(str(FOLDER / "Dockerfile"))
    last = {command.cmd: command for command in commands}
    home = re.search(r"\sHOME=(\S+)", last["ENV"].original)[1]
    assert home == f"/home/{last['USER'].value[0]}"
    assert f"{home}/.ray" in last["RUN"].original  # or Docker would create it, owned by root
    started = docker_start_cmds(
        "ubuntu", "image", {"~/secrets.env": ""}, "c", [], "f", home, "docker"
    )
    assert f":{home}/secrets.env" in started


def test_only_the_workers_wait_for_a_model_to_be_ready():
    def probe(group):
        return group["template"]["spec"]["containers"][0].get("readinessProbe")

    assert probe(RAY_CLUSTER["headGroupSpec"]) is None
    for group in RAY_CLUSTER["workerGroupSpecs"]:
        assert probe(group)["exec"]["command"][-1].endswith(":8000/ready")


def test_rays_autoscaler_reads_the_declared_cluster_from_the_rayservice():
    resource = {"metadata": {"name": "fleetserve", "namespace": "default"}, "spec": RAY_CLUSTER}
    node_types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    assert workers(node_types) == DECLARED
    memory = [
        node_types[group.labels["gpu"]]["resources"]["memory"] for group in FLEET.cluster.nodes
    ]
    assert memory == [group.memory for group in FLEET.cluster.nodes]
    assert RAY_CLUSTER["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_pods_and_the_claim_pass_the_kubernetes_schema():
    groups = [RAY_CLUSTER["headGroupSpec"], *RAY_CLUSTER["workerGroupSpecs"]]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}}
    for manifest in [CLAIM, *(pod | group["template"] for group in groups)]:
        kubernetes_validate.validate(manifest, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            pod | {"spec": {"containers": [], "volume": []}}, "1.34", strict=True
        )


def test_the_fleet_names_the_postgresql_of_its_manifests_and_has_its_password():
    service, server = yaml.safe_load_all((FOLDER / "postgresql.yaml").read_text())
    for manifest in (service, server):
        kubernetes_validate.validate(manifest, "1.34", strict=True)
    assert service["spec"]["selector"] == server["spec"]["template"]["metadata"]["labels"]

    def env_of(group):
        return {each["name"]: each for each in group["template"]["spec"]["containers"][0]["env"]}

    env, host = env_of(server["spec"]), service["metadata"]["name"]
    user, database = env["POSTGRES_USER"]["value"], env["POSTGRES_DB"]["value"]
    assert FLEET.store == f"postgresql://{user}@{host}/{database}"
    for group in [RAY_CLUSTER["headGroupSpec"], *RAY_CLUSTER["workerGroupSpecs"]]:
        assert contains(
            env_of(group)["PGPASSWORD"]["valueFrom"], env["POSTGRES_PASSWORD"]["valueFrom"]
        )


def test_the_dockerfile_parses_and_copies_what_exists():
    commands = dockerfile.parse_file(str(FOLDER / "Dockerfile"))
    assert {command.cmd.lower() for command in commands} <= set(dockerfile.all_cmds())
    stages = [command.value[2] for command in commands if command.value[1:2] == ("AS",)]
    assert stages == ["cpu", "cuda"]
    sent = (FOLDER / "Dockerfile.dockerignore").read_text().split()
    for command in commands:
        for path in command.value[:-1] if command.cmd == "COPY" else ():
            assert (ROOT / path).exists()
            assert f"!{path}" in sent


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_the_dashboard_has_only_fields_of_grafanas_model_and_valid_queries():
    register_default_plugins()
    dashboard = json.loads((FOLDER / "grafana.json").read_text())
    # Grafana's own types drop every field that they do not know.
    assert contains(json.loads(JSONEncoder().encode(Dashboard.from_json(dashboard))), dashboard)
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            promql_parser.parse(target["expr"].replace("$__rate_interval", "1m"))
    by_client = set(re.findall(r"\bfleetserve_(\w+)_total", json.dumps(dashboard)))
    assert by_client
    assert by_client <= set(COUNTERS)
