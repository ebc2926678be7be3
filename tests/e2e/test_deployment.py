"""Runs the commands of the deployment files as plain processes, without a container engine."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from shardline import Client
from support.server import ROOT, Process, Server, free_port, run, wait_for


def compose(*files, **variables):
    if not (program := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not installed")
    command = [program, *(f"--file={ROOT / file}" for file in files), "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def manifests():
    """The specs of all documents in deploy/, by kind and name."""
    files = sorted(ROOT.glob("deploy/*.yaml"))
    documents = [d for path in files for d in yaml.safe_load_all(path.read_text())]
    return {(d["kind"], d["metadata"]["name"]): d.get("spec") for d in documents}


def test_the_gpu_override_lets_nccl_link_the_shards_directly():
    services = compose("docker-compose.yml", "docker-compose.gpu.yml")["services"]
    for rank in (0, 1):
        shard = services[f"shard-{rank}"]
        # With only one GPU in sight, the shard would leave half of its memory for the other.
        (devices,) = shard["deploy"]["resources"]["reservations"]["devices"]
        assert devices["device_ids"] == ["0", "1"]
        assert f"--host-share={rank + 1}/2" in shard["command"]
        assert shard["ipc"] == shard["network_mode"] == "service:namespaces"
        assert {"HF_HOME", "NCCL_HOSTID"} < shard["environment"].keys()
    assert int(services["namespaces"]["shm_size"]) == 1 << 30
    assert {port["host_ip"] for port in services["router"]["ports"]} == {"127.0.0.1"}


def test_the_monitoring_profile_refers_only_to_ports_that_exist():
    services = compose("docker-compose.yml", COMPOSE_PROFILES="monitoring")["services"]
    ports = {
        f"{name}:{p['target']}"
        for name, service in services.items()
        for p in service.get("ports", ())
    }
    mounted = [v["source"] for name in ("prometheus", "grafana") for v in services[name]["volumes"]]
    settings = "".join(Path(path).read_text() for path in mounted if path.endswith(".yml"))
    assert (
        ports
        > set(re.findall(r"[a-z]+:\d+", settings))
        == {"router:3000", "prometheus:9090", "jaeger:16686"}
    )
    assert "grafana" not in compose("docker-compose.yml")["services"]


@pytest.mark.full  # test_containers.py runs the same stack in containers.
def test_the_compose_stack_serves_the_default_model_and_survives_a_restart(stack):
    ports = {"HTTP_PORT": str(free_port()), "GRPC_PORT": str(free_port())}
    config = json.dumps(compose("docker-compose.yml")).replace(":3000", ":" + ports["HTTP_PORT"])
    volumes = {
        "/run/shardline": stack.enter_context(tempfile.TemporaryDirectory()),
        '"/data': '"' + os.environ.get("HF_HOME", f"{Path.home()}/.cache/huggingface"),
    }
    for inside, outside in volumes.items():
        config = config.replace(inside, outside)
    services = json.loads(config)["services"]
    services["router"]["command"] += [
        "--port",
        ports["HTTP_PORT"],
        "--grpc-port",
        ports["GRPC_PORT"],
    ]

    def up(name):
        env = {key: value for key, value in services[name]["environment"].items() if value}
        return stack.enter_context(Process(*services[name]["command"], env=env))

    def healthy(name):
        kind, program, *args = services[name]["healthcheck"]["test"]
        assert (kind, program, services[name]["restart"]) == ("CMD", "shardline", "unless-stopped")
        return run(*args).returncode == 0

    assert not any(map(healthy, services))
    processes = {name: up(name) for name in services}
    wait_for(lambda: "Serving" in processes["router"].log, 300)
    assert all(map(healthy, services))
    client = stack.enter_context(Client(f"127.0.0.1:{ports['GRPC_PORT']}"))
    assert (client.info().num_shard, client.info().collective) == (2, "shared memory")

    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = client.stream(question, temperature=0, max_tokens=20)
    first = next(stream).text
    processes["shard-1"].popen.kill()
    processes["shard-1"].popen.wait()
    up("shard-1")
    assert "Paris" in first + "".join(message.text for message in stream)


def test_the_manifests_commands_form_a_replica(stack, tiny):
    specs = manifests()
    group = specs["LeaderWorkerSet", "shardline-group"]["leaderWorkerTemplate"]
    pods = {
        "router": specs["Deployment", "shardline-router"]["template"],
        "whole": specs["Deployment", "shardline-shard"]["template"],
        "part": group["workerTemplate"],
    }
    for name in ("whole", "part"):
        assert specs["Service", "shardline-shards"]["selector"] == pods[name]["metadata"]["labels"]
    secret = {"SHARDLINE_SHARD_SECRET": "sesame"}
    ports = [free_port() for _ in range(3)]

    def args(name, address, **variables):
        variables |= {"MODEL_ID": tiny, "LWS_GROUP_SIZE": group["size"], "LWS_LEADER_ADDRESS": "g"}
        text = "\n".join(pods[name]["spec"]["containers"][0]["args"])
        text = re.sub(r"[\w.-]+:9000", address, text).replace("0.0.0.0", "127.0.0.1")
        return re.sub(r"\$\((\w+)\)", lambda found: str(variables[found[1]]), text).split("\n")

    for port, name, index in zip(ports, ["part", "part", "whole"], [0, 1, 0], strict=True):
        stack.enter_context(
            Process(*args(name, f"127.0.0.1:{port}", LWS_WORKER_INDEX=index), env=secret)
        )
    command, *flags = args("router", ",".join(f"127.0.0.1:{port}" for port in ports))
    router = stack.enter_context(Server(command, tiny, *flags, env=secret))
    router.wait_ready()
    wait_for(lambda: router.load.ready_replicas == 2)
    for probe in ("livenessProbe", "readinessProbe"):
        assert (
            router.health(pods["router"]["spec"]["containers"][0][probe]["httpGet"]["path"]) == 200
        )


def test_the_gpu_manifests_ask_for_gpus_and_keep_tritons_cache_on_a_volume(tiny):
    specs = manifests()
    (cache,) = re.findall(r"TRITON_CACHE_DIR=(\S+)", (ROOT / "Dockerfile").read_text())
    containers = {}
    for name, gpus in [("gpu-shard", 1), ("serve", 2), ("shard", None)]:
        pod = specs["Deployment", f"shardline-{name}"]["template"]["spec"]
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume["emptyDir"] for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus
        assert str(Path(cache).parent) in mounts
        assert gpus != 2 or mounts["/dev/shm"]["medium"] == "Memory"
        containers[name] = container
    assert containers["gpu-shard"]["args"] == containers["shard"]["args"]

    command, _, *flags = (
        arg.replace("0.0.0.0", "127.0.0.1") for arg in containers["serve"]["args"]
    )
    with Server(command, tiny, *flags) as server:
        server.wait_ready()
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert server.health(containers["serve"][probe]["httpGet"]["path"]) == 200
