"""Installs and upgrades the chart under Kubernetes' own controllers, while requests go on."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import models
from support.chart import CHART, helm
from support.cluster import Cluster
from support.server import ROOT, SLOW, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]

WORKLOADS = ("deployments/shardline-router", "statefulsets/shardline-shard")
# Each reply takes three seconds, so that some are open whenever a pod stops.
BODY = {"prompt": [7] * 20, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "seed": SLOW}


def upgrade(cluster, values):
    flags = "--install", f"--kubeconfig={cluster.kubeconfig}"
    return helm("upgrade", "shardline", CHART, *flags, values=values)


@pytest.mark.parametrize(("routers", "replicas"), [(2, 2), (1, 2)])
def test_upgrades_roll_through_and_fail_no_request(stack, tmp_path, routers, replicas):
    for name, layers in [("old", 2), ("new", 1)]:
        models.llama(tmp_path / "models" / name, num_hidden_layers=layers)
    cluster = stack.enter_context(Cluster(tmp_path, {"models": tmp_path / "models"}))
    cluster.start()

    def apply(model, *router_flags):
        faults = {"name": "PYTHONPATH", "value": str(ROOT / "tests/support/faults")}
        values = {
            "model": {"id": f"/data/{model}", "servedName": model},
            "modelVolume": {"existingClaim": "models"},
            "router": {"replicas": routers, "extraArgs": ["--kv-cache-tokens=8192", *router_flags]},
            "shard": {
                "replicas": replicas,
                "gpu": False,
                "extraArgs": ["--threads=1"],
                "extraEnv": [faults],
            },
            "timeouts": {"deregisterSeconds": 1, "drainSeconds": 15},
        }
        done = upgrade(cluster, values)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr

    def workloads():
        return [cluster.get(f"/apis/apps/v1/namespaces/default/{path}") for path in WORKLOADS]

    def has_rolled_out():
        time.sleep(0.5)
        assert not [client.result() for client in clients if client.done()]
        counts = "replicas", "updatedReplicas", "availableReplicas"
        return (
            all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"]
                and {each["status"].get(count) for count in counts} == {each["spec"]["replicas"]}
                for each in workloads()
            )
            and len(cluster.pods()) == routers + replicas
        )

    def keep_asking():
        replies = set()
        while not finish.is_set():
            ready = list(filter(None, cluster.endpoints.copy().values()))
            assert ready, "the Service has no endpoint"
            reply = random.choice(ready).http("/v1/completions", BODY)
            replies.add((reply["model"], reply["choices"][0]["text"]))
        return replies

    clients = []
    apply("old")
    wait_for(has_rolled_out, 300)
    for name in ("router", "shard"):
        budget = f"/apis/policy/v1/namespaces/default/poddisruptionbudgets/shardline-{name}"
        wait_for(lambda budget=budget: cluster.get(budget)["status"]["disruptionsAllowed"] == 1)

    apply("old")  # The secret that the chart made is kept, so nothing restarts.
    assert [each["metadata"]["generation"] for each in workloads()] == [1, 1]

    finish = threading.Event()
    threads = stack.enter_context(ThreadPoolExecutor())
    stack.callback(finish.set)
    clients += [threads.submit(keep_asking) for _ in range(4)]

    apply("old", "--speculate=0")  # only the routers
    wait_for(has_rolled_out, 300)

    # With broken routers, the first new shard is never taken, so the rollout stops there.
    apply("new", "--no-such-flag")
    wait_for(lambda: workloads()[1]["status"].get("updatedReplicas") == 1, 300)
    time.sleep(30)
    assert workloads()[1]["status"]["currentReplicas"] == replicas - 1

    apply("new")
    wait_for(has_rolled_out, 400)
    finish.set()
    replies = set.union(*(client.result() for client in clients))
    # Both models have one tokenizer, yet neither's weights ever answered under the other's name.
    assert sorted(name for name, _ in replies) == ["new", "old"]
    assert len({text for _, text in replies}) == 2


def test_the_api_server_takes_gpu_pods_with_claims_as_restricted(stack, tmp_path):
    cluster = stack.enter_context(Cluster(tmp_path, {}))
    cluster.start()
    values = {
        "router": {"replicas": 0},
        "shard": {"replicas": 0, "tensorParallel": 2},
        "kvOffload": {"memoryGb": 8, "diskGb": 50},
        "secrets": {name: {"name": "mine"} for name in ("hfToken", "apiKey", "apiKeysFile")},
        "networkPolicy": {"routerClients": [{"namespaceSelector": {}}]},
    }
    done = upgrade(cluster, values)
    assert done.returncode == 0 and "PodSecurity" not in done.stderr, done.stderr
    lax = upgrade(cluster, values | {"securityContext": {"allowPrivilegeEscalation": True}})
    assert "would violate PodSecurity" in lax.stderr
