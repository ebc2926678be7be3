"""Renders the Helm chart, and runs the containers of its pods as plain processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from support.server import ROOT, SHARDLINE, Process

CHART = ROOT / "deploy/helm/shardline"


def program(name, package):
    if not (path := shutil.which(name)):
        pytest.skip(f"{name} is not installed; see `make tools ARGS={package}`")
    return path


def helm(*args, values=None):
    command = [program("helm", "kubernetes-helm"), *map(str, args), "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(values=None, release="shardline"):
    """The chart's objects, by kind and name."""
    result = helm("template", release, CHART, values=values)
    assert result.returncode == 0, result.stderr
    documents = filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def expand(text, variables):
    """Kubernetes' own expansion of $(NAME), in which $$ is a plain $."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", str(text)
    )


class Pod(Process):
    """Runs a pod's one container on loopback, with its command, arguments and environment.

    `ports` gives the port that stands for each of the container's, and `shard_ports` the same for
    every pod behind the shards' Service. `secrets` has the contents of each Secret, and `claims`
    the folder of each existing claim. All other volumes are made in `folder`.
    """

    def __init__(self, name, spec, *, ports, shard_ports, secrets, claims, folder):
        (self.container,) = spec["containers"]
        self.ports, self._shard_ports = ports, shard_ports
        self.mounts = {}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume = volumes.get(mount["name"], {})  # or else a StatefulSet's claim
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            path = self.mounts[mount["mountPath"]] = claims.get(claim, folder / mount["name"])
            path.mkdir(parents=True, exist_ok=True)
            for item in volume.get("secret", {}).get("items", ()):
                (path / item["path"]).write_text(
                    secrets[volume["secret"]["secretName"]][item["key"]]
                )

        variables = {}
        for entry in self.container["env"]:
            if "value" in entry:
                value = self._localize(expand(entry["value"], variables))
            elif source := entry["valueFrom"].get("secretKeyRef"):
                value = secrets[source["name"]][source["key"]]
            else:
                assert entry["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.name"
                value = name
            variables[entry["name"]] = value
        self._env = variables | {"PATH": f"{Path(SHARDLINE).parent}:{os.environ['PATH']}"}
        words = self.container["command"] + self.container["args"]
        words = [self._localize(expand(word, variables)) for word in words]
        super().__init__(*words[1:], program=words[:1], env=self._env)

    def _localize(self, text):
        def shards(found):
            return ",".join(f"127.0.0.1:{pod[int(found[1])]}" for pod in self._shard_ports)

        text = re.sub(r"(?<![\w/.-])/[\w/]+", lambda found: self._host_path(found[0]), text)
        text = re.sub(
            r"(?<=0\.0\.[01]:)\d+|(?<=port=)\d+", lambda m: str(self.ports[int(m[0])]), text
        )
        return re.sub(r"[\w-]+-shard\.\w+\.svc:(\d+)", shards, text).replace("0.0.0.0", "127.0.0.1")

    def _host_path(self, path):
        for inside, outside in self.mounts.items():
            if Path(path).is_relative_to(inside):
                return str(outside / Path(path).relative_to(inside))
        return path

    def passes(self, handler):
        """Runs a probe or a lifecycle hook."""
        if "exec" in handler:
            command = [self._localize(word) for word in handler["exec"]["command"]]
            done = subprocess.run(command, env=os.environ | self._env, capture_output=True)
            return done.returncode == 0
        names = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        with contextlib.suppress(OSError):
            self.http(handler["httpGet"]["path"], port=names[handler["httpGet"]["port"]])
            return True
        return False

    def probe(self, kind):
        return self.passes(self.container[f"{kind}Probe"])

    def http(self, path, body=None, key=None, port=3000):
        """Returns the parsed reply. Raises HTTPError, which is an OSError, for a failure."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.ports[port]}{path}",
            body and json.dumps(body).encode(),
            {"content-type": "application/json"} | ({"x-api-key": key} if key else {}),
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=120) as reply:
            return json.loads(reply.read() or "null")
