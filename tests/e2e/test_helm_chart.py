"""The Helm chart: its output against Kubernetes' schemas, and its commands as processes."""

import base64
import copy
import importlib.metadata
import signal
from urllib.error import HTTPError

import kubernetes_validate
import pytest
import yaml

from support.chart import CHART, Pod, helm, render
from support.server import ROOT, START_SECONDS, free_port, gone, wait_for

ROUTERS, SHARDS = ("Deployment", "shardline-router"), ("StatefulSet", "shardline-shard")
OWN_SECRET = {"secrets": {"shard": {"name": "mine"}}}
PLACEMENT = {
    "extraEnv": [{"name": "LOG_LEVEL", "value": "warn"}],
    "extraVolumes": [{"name": "more", "configMap": {"name": "more"}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
    "podAnnotations": {"a": "1"},
    "podLabels": {"b": "true"},
    "nodeSelector": {"pool": "llm"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "topologySpreadConstraints": [
        {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    ],
    "priorityClassName": "high",
    "runtimeClassName": "nvidia",
}
VALUES = {
    "default": {},
    "smallest": {
        "router": {"replicas": 1},
        "shard": {"replicas": 1, "gpu": False},
        "modelVolume": {"persistent": False},
        "podDisruptionBudget": {"enabled": False},
        "networkPolicy": {"enabled": False},
    },
    "shared claim": {
        "model": {"id": "/data/my model: #1"},
        "modelVolume": {"existingClaim": "123", "readOnly": True},
    },
    "everything": {
        "model": {"revision": "123", "servedName": "true"},
        "image": {"router": "host:5000/r@sha256:" + "0" * 64, "pullSecrets": [{"name": "pull"}]},
        "extraArgs": ["--max-concurrent-requests", "256"],
        "router": PLACEMENT | {"extraArgs": ["--cors-allow-origin=*"]},
        "shard": PLACEMENT | {"replicas": 3, "tensorParallel": 4},
        "modelVolume": {"storageClass": "fast"},
        "kvOffload": {"memoryGb": 2.5, "diskGb": 100, "storageClass": "local"},
        "secrets": {
            key: {"name": "mine"}
            for key in ("shard", "hfToken", "apiKey", "apiKeysFile", "metricsKey")
        },
        "service": {"type": "LoadBalancer", "httpPort": 80, "annotations": {"c": "2"}},
        "networkPolicy": {"routerClients": [{"namespaceSelector": {}}]},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "inferencePool": {"enabled": True, "endpointPicker": {"name": "picker"}},
    },
}
CUSTOM_KINDS = ("ServiceMonitor", "InferencePool", "LeaderWorkerSet")


def pod(objects, workload):
    return objects[workload]["spec"]["template"]


@pytest.mark.quick(version=["1.27"])
@pytest.mark.parametrize("version", ["1.27", kubernetes_validate.utils.latest_version()])
@pytest.mark.parametrize("name", VALUES)
def test_the_output_fits_kubernetes_schemas(name, version):
    objects = render(VALUES[name])
    assert {ROUTERS, SHARDS, ("Service", "shardline")} < objects.keys()
    for (kind, _), each in objects.items():
        if kind not in CUSTOM_KINDS:
            kubernetes_validate.validate(each, version, strict=True)


def test_the_plain_manifests_fit_them_too():
    documents = [
        d for path in ROOT.glob("deploy/*.yaml") for d in yaml.safe_load_all(path.read_text())
    ]
    assert len(documents) > 5
    for each in documents:
        if each["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(each, "1.27", strict=True)


def test_that_check_fails_on_a_bad_manifest():
    good = render()[SHARDS]
    for field, value in [("livenesProbe", {}), ("args", [1]), ("ports", [{"name": "rank-0"}])]:
        bad = copy.deepcopy(good)
        bad["spec"]["template"]["spec"]["containers"][0][field] = value
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(bad, "1.27", strict=True)


def test_every_selector_finds_its_pods_and_every_mount_its_volume():
    objects = render(VALUES["everything"])
    labels = {name: pod(objects, name)["metadata"]["labels"] for name in (ROUTERS, SHARDS)}
    for (kind, name), each in objects.items():
        selector = each["spec"].get("selector") or each["spec"]["podSelector"]
        wanted = selector.get("matchLabels", selector).items()
        found = [workload for workload in labels if wanted <= labels[workload].items()]
        assert found == [SHARDS if name.endswith("-shard") else ROUTERS], (kind, name)
    for workload in labels:
        spec, claims = (
            pod(objects, workload)["spec"],
            objects[workload]["spec"].get("volumeClaimTemplates", []),
        )
        volumes = [each.get("metadata", each)["name"] for each in spec["volumes"] + claims]
        assert sorted(volumes) == sorted(m["name"] for m in spec["containers"][0]["volumeMounts"])
    (shard,) = pod(objects, SHARDS)["spec"]["containers"]
    assert shard["resources"]["limits"] == {"cpu": "16", "memory": "75Gi", "nvidia.com/gpu": 4}
    assert "--kernels=cuda" in shard["args"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"shard": {"replica": 3}}, "'replica' not allowed"),
        ({"shard": {"tensorParallel": 0}}, "tensorParallel"),
        ({"modelVolume": {"size": "100GB"}}, "size"),
        ({"shard": {"replicas": 1}}, "may be at most shard.replicas"),
        ({"model": {"id": "/data/m"}}, "set modelVolume.existingClaim"),
        ({"modelVolume": {"readOnly": True}}, "needs modelVolume.existingClaim"),
        ({"image": {"shard": "host:5000/shard:1"}}, "put that in image.tag"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.name"),
        ({"shard": {"extraArgs": ["--num-shard=2"]}}, "set shard.tensorParallel"),
    ],
    ids=str,
)
def test_a_mistake_in_the_values_is_named(values, words):
    result = helm("template", CHART, values=values)
    assert result.returncode and words.lower() in result.stderr.lower()


def test_an_upgrade_replaces_the_routers_along_with_the_shards_but_not_the_reverse():
    before = render(OWN_SECRET)
    for change, replaced in [
        ({"shard": {"replicas": 3}}, []),
        ({"router": {"extraArgs": ["--speculate=0"]}}, [ROUTERS]),
        ({"shard": {"extraArgs": ["--quantize=int4"]}}, [ROUTERS, SHARDS]),
    ]:
        after = render(OWN_SECRET | change)
        assert [w for w in (ROUTERS, SHARDS) if pod(before, w) != pod(after, w)] == replaced


def test_a_router_surges_only_if_there_is_a_replica_for_it():
    for routers, replicas, surge in [(1, 1, 0), (2, 2, 0), (1, 2, 1), (2, 3, 1)]:
        objects = render({"router": {"replicas": routers}, "shard": {"replicas": replicas}})
        update = objects[ROUTERS]["spec"]["strategy"]["rollingUpdate"]
        assert update == {"maxSurge": surge, "maxUnavailable": 1 - surge}


def test_any_release_name_gives_names_that_kubernetes_takes():
    for _, name in render(release="1." + "long" * 12):
        assert name[0].isalpha() and "." not in name and len(name) <= 52


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == importlib.metadata.version("shardline")


@pytest.mark.quick(size=[1])
@pytest.mark.parametrize("size", [1, 2])
def test_the_commands_serve_through_each_router(stack, tiny, tmp_path, size):
    objects = render(
        {
            "model": {"id": f"/data/{tiny.name}", "servedName": "tiny"},
            "modelVolume": {"existingClaim": "models", "readOnly": True},
            "router": {"extraArgs": ["--kv-cache-tokens=8192"]},
            "shard": {"gpu": False, "tensorParallel": size, "extraArgs": ["--threads=1"]},
            "kvOffload": {"memoryGb": 0.01, "diskGb": 0.01},
            "secrets": {name: {"name": "mine"} for name in ("hfToken", "apiKey", "apiKeysFile")},
        }
    )
    made = objects["Secret", "shardline"]["data"]
    secrets = {
        "shardline": {key: base64.b64decode(value).decode() for key, value in made.items()},
        "mine": {
            "HF_TOKEN": "",
            "SHARDLINE_API_KEY": "the-key-of-the-operator",
            "keys.yaml": "keys: [{name: alice, key: the-key-of-alice}]",
        },
    }
    shard_ports = [{9000 + rank: free_port() for rank in range(size)} for _ in range(2)]

    def start(workload, index, ports):
        name = f"{workload[1]}-{index}"
        return stack.enter_context(
            Pod(
                name, pod(objects, workload)["spec"], ports=ports, shard_ports=shard_ports,
                secrets=secrets, claims={"models": tiny.parent}, folder=tmp_path / name,
            )
        )  # fmt: skip

    shards = [start(SHARDS, *numbered) for numbered in enumerate(shard_ports)]
    for shard in shards:
        wait_for(lambda shard=shard: shard.log.count("is ready on") == size, START_SECONDS)
    assert shards[0].probe("liveness") and not shards[0].probe("startup")  # It has no router.

    routers = [start(ROUTERS, i, {3000: free_port(), 50051: free_port()}) for i in range(2)]
    wait_for(lambda: all(router.probe("readiness") for router in routers), START_SECONDS)
    assert all(each.probe("startup") for each in shards + routers)
    assert all(router.probe("liveness") for router in routers)

    body = {
        "model": "tiny",
        "prompt": [7] * 40,
        "max_tokens": 8,
        "temperature": 0,
        "ignore_eos": True,
    }
    replies = [
        router.http("/v1/completions", body, key)
        for router, key in zip(
            routers, ["the-key-of-the-operator", "the-key-of-alice"], strict=True
        )
    ]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[0]["usage"]["completion_tokens"] == 8
    with pytest.raises(HTTPError, match="401"):
        routers[0].http("/v1/completions", body)
    assert (shards[0].mounts["/kv"] / "cache").is_dir()

    # A container ends with all its ranks: cleanly on SIGTERM, and with an error if one crashes.
    stopped, crashed = (shard.children() or [shard.popen] for shard in shards)
    shards[0].popen.send_signal(signal.SIGTERM)
    crashed[-1].kill()
    assert shards[0].popen.wait(60) == 0 and shards[1].popen.wait(60) != 0
    assert size == 1 or all(map(gone, stopped + crashed))
    assert not shards[1].probe("liveness")
    wait_for(lambda: not any(router.probe("readiness") for router in routers))
    assert all(router.probe("liveness") for router in routers)
