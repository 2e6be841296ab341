"""deploy/, as far as it can be checked with no engine and no cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import typer
import yaml
from support.services import NotInstalled, from_conda

from perdure import Principal, cli
from perdure.cli import health
from perdure.cli.children import OVERTIME_SECONDS
from perdure.plans import task_queue
from perdure.server import create_app, serving

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
SECRETS = {"POSTGRES_PASSWORD": "given-password", "PERDURE_API_KEYS": '{"given-key": {}}'}


def run(program, package, *arguments, **variables):
    """conda-forge's comes first: one on PATH may be a wrapper that looks for an engine or a cluster."""
    try:
        found = from_conda(package) / program
    except NotInstalled as missing:
        found = shutil.which(program) or missing.skip_unless_ci()
    env = {"PATH": os.environ["PATH"], "KUBECONFIG": os.devnull, **variables}
    return subprocess.run([found, *arguments], env=env, cwd=DEPLOY, capture_output=True, text=True)


def render_compose(**variables):
    options = ("--env-file", os.devnull, "config", "--format", "json")
    return run("docker-compose", "docker-compose", *options, **variables)


@pytest.fixture(scope="module")
def compose():
    done = render_compose(**SECRETS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


@pytest.fixture(scope="module")
def cluster():
    done = run("kubectl", "kubernetes-client", "kustomize", "kubernetes")
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout)}


def parsed(arguments):
    """By the real command's parser, which refuses a flag that it does not have."""
    name, *rest = arguments
    return typer.main.get_command(cli.app).commands[name].make_context(name, rest).params


@dataclass
class Service:
    options: dict
    probes: list[tuple[int, str]]
    grace_seconds: int


def in_compose(service):
    probes = re.findall(r"http://127.0.0.1:(\d+)(/\w*)", service["healthcheck"]["test"][-1])
    grace = int(service.get("stop_grace_period", "10s").removesuffix("s"))
    return Service(parsed(service["command"]), [(int(port), path) for port, path in probes], grace)


def in_cluster(deployment):
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["image"].startswith("perdure:") and pod["securityContext"]["runAsNonRoot"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    gets = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    probes = [(ports[get["port"]], get["path"]) for get in gets]
    return Service(parsed(container["args"]), probes, pod.get("terminationGracePeriodSeconds", 30))


@pytest.fixture(params=["compose", "cluster"])
def service(request):
    rendered = request.getfixturevalue(request.param)
    if request.param == "compose":
        return lambda name: in_compose(rendered[name])
    return lambda name: in_cluster(rendered["Deployment", f"perdure-{name}"])


async def assert_probes_pass(service, port, url):
    assert service.probes and {probed for probed, _ in service.probes} == {port}
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        for _, path in service.probes:
            assert (await http.get(path, headers={"Host": "pod.test"})).status_code == 200, path


async def test_workers_are_probed_on_real_routes_and_get_time_to_drain(service):
    worker = service("worker")
    assert worker.grace_seconds > worker.options["drain_seconds"] + OVERTIME_SECONDS
    assert worker.options["health_host"] == "0.0.0.0"
    with health.serving(health.LOOPBACK, 0, lambda: True, str) as port:
        await assert_probes_pass(worker, worker.options["health_port"], f"http://127.0.0.1:{port}")


async def test_the_api_is_probed_on_real_routes_that_need_no_key(service, client):
    api = service("api")
    assert api.options["host"] == "0.0.0.0"
    async with serving(create_app(client, api_keys={"key": Principal()}), port=0) as url:
        await assert_probes_pass(api, api.options["port"], url)


def test_compose_holds_no_secret_and_publishes_only_on_loopback(compose):
    assert {port["host_ip"] for each in compose.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    for each in compose.values():
        for name, value in each["environment"].items():
            if re.search("PASSWORD|PWD|KEY", name):
                assert value in (None, *SECRETS.values())
    for missing in SECRETS:
        refused = render_compose(**{**SECRETS, missing: ""})
        assert refused.returncode and missing in refused.stderr


def test_compose_migrates_first_and_its_workers_can_be_scaled(compose):
    parsed(compose["migrate"]["command"])
    for name in ("worker", "api"):
        assert compose[name]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"
    assert not {"ports", "container_name"} & compose["worker"].keys()


def test_the_image_is_not_root_and_copies_only_what_it_is_sent():
    assert int(re.findall(r"(?m)^USER (.+)", DOCKERFILE)[-1]) > 0
    sent = re.findall(r"(?m)^!(.+)", (ROOT / ".dockerignore").read_text())
    copied = " ".join(re.findall(r"(?m)^COPY (?!--from)(.+) \S+$", DOCKERFILE)).split()
    assert sorted(copied) == sorted(sent) and all((ROOT / name).exists() for name in copied)


def test_the_scaler_watches_the_queue_of_each_agent_in_the_image(cluster, compose):
    targets = in_cluster(cluster["Deployment", "perdure-worker"]).options["targets"]
    default = parsed(json.loads(re.search(r"(?m)^CMD (.+)", DOCKERFILE)[1]))
    assert targets == default["targets"] == in_compose(compose["worker"]).options["targets"]
    names = "import sys; from perdure.cli.loading import *; print(*load_worker(sys.argv[1:]).agent_names)"
    folder = ROOT / re.search(r"COPY (\S+) /app", DOCKERFILE)[1]
    agents = subprocess.check_output([sys.executable, "-c", names, *targets], cwd=folder, text=True).split()
    scaler = cluster["ScaledObject", "perdure-worker"]["spec"]
    assert ("Deployment", scaler["scaleTargetRef"]["name"]) in cluster
    (settings,) = (each["data"] for (kind, _), each in cluster.items() if kind == "ConfigMap")
    watched = [trigger["metadata"] for trigger in scaler["triggers"]]
    assert [(each["endpoint"], each["namespace"], each["taskQueue"]) for each in watched] == [
        (settings["TEMPORAL_ADDRESS"], settings["TEMPORAL_NAMESPACE"], task_queue(agent)) for agent in agents
    ]
