"""Kubernetes' real control plane on loopback, with a stand-in for the kubelet.

The API server and the workload controllers decide what runs. Each pod then runs as a plain process,
so there are no images, networks, DNS or resource limits.
"""

import base64
import contextlib
import json
import secrets
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx2

from support.chart import Pod, program
from support.server import Process, free_port, wait_for

NAMESPACE = "/api/v1/namespaces/default"
_MAX_SHARD_PODS = 3


class Cluster(contextlib.ExitStack):
    """`claims` has the folder of each existing claim."""

    def __init__(self, folder, claims):
        super().__init__()
        self.kubeconfig = folder / "kubeconfig"
        self.endpoints = {}  # the routers to which a Service would send requests, by name
        self._folder, self._claims, self._closing = folder, claims, threading.Event()
        self._shard_ports = [{9000: free_port()} for _ in range(_MAX_SHARD_PODS)]
        self._pods = {}  # as the API server last listed them, by uid

    def start(self):
        self._start_control_plane()
        modes = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.patch(NAMESPACE, {"metadata": {"labels": modes}})
        threads = self.enter_context(ThreadPoolExecutor(32))
        kubelet = threads.submit(self._watch_pods, threads)
        self.callback(kubelet.result)
        self.callback(self._closing.set)

    def get(self, path):
        return self._api.get(path).raise_for_status().json()

    def patch(self, path, body):
        headers = {"content-type": "application/merge-patch+json"}
        self._api.patch(path, content=json.dumps(body), headers=headers).raise_for_status()

    def pods(self):
        return self.get(f"{NAMESPACE}/pods")["items"]

    def _start_control_plane(self):
        def run(name, package, *flags):
            self.enter_context(Process(*flags, program=[program(name, package)]))

        folder, port = self._folder, free_port()
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key, certificate, url = folder / "key", folder / "certificate", f"https://127.0.0.1:{port}"
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out",
             certificate, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"],
            check=True, capture_output=True,
        )  # fmt: skip
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": url, "certificate-authority": str(certificate)},
                }
            ],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        run(
            "etcd", "etcd", f"--data-dir={folder}/etcd", "--log-level=error", "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
        )  # fmt: skip
        run(
            "kube-apiserver", "kubernetes-server", f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}",
            "--endpoint-reconciler-type=none", f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC", "--watch-cache=false",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}", f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}", f"--service-account-issuer={url}",
        )  # fmt: skip
        self._api = self.enter_context(
            httpx2.Client(
                base_url=url, headers={"authorization": f"Bearer {token}"}, timeout=60,
                verify=ssl.create_default_context(cafile=certificate), trust_env=False,
            )
        )  # fmt: skip

        def is_up():
            with contextlib.suppress(httpx2.HTTPError):
                return self._api.get("/readyz").is_success and self.get(NAMESPACE)

        wait_for(is_up, 180)
        run(
            "kube-controller-manager", "kubernetes-server", f"--kubeconfig={self.kubeconfig}",
            "--controllers=deployment,replicaset,statefulset,disruption,serviceaccount",
            "--leader-elect=false", "--secure-port=0",
        )  # fmt: skip

    def _watch_pods(self, threads):
        running = {}
        while not self._closing.wait(0.3):
            self._pods = {pod["metadata"]["uid"]: pod for pod in self.pods()}
            for uid in self._pods.keys() - running.keys():
                running[uid] = threads.submit(self._run_pod, uid, self._pods[uid])
        for future in running.values():
            future.result()

    def _run_pod(self, uid, listed):
        """Starts the container, probes it and stops it, but does not restart one that exits."""
        name, spec = listed["metadata"]["name"], listed["spec"]
        path, (container,) = f"{NAMESPACE}/pods/{name}", spec["containers"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        self._api.post(f"{path}/binding", json=binding).raise_for_status()
        if is_router := container["name"] == "router":
            ports = {3000: free_port(), 50051: free_port()}
        else:
            ports = self._shard_ports[int(name.rpartition("-")[2])]
        stored = {
            secret["metadata"]["name"]: {
                k: base64.b64decode(v).decode() for k, v in secret["data"].items()
            }
            for secret in self.get(f"{NAMESPACE}/secrets")["items"]
        }
        with Pod(
            name, spec, ports=ports, shard_ports=self._shard_ports, secrets=stored,
            claims=self._claims, folder=self._folder / name,
        ) as pod:  # fmt: skip
            has_started = was_ready = False
            while "deletionTimestamp" not in self._pods[uid]["metadata"]:
                if self._closing.wait(1):
                    return
                has_started = has_started or pod.probe("startup")
                is_ready = has_started and (not is_router or pod.probe("readiness"))
                if is_ready != was_ready:
                    was_ready = is_ready
                    self._report(path, is_ready)
                    if is_router:
                        self.endpoints[name] = pod if is_ready else None
            self.endpoints[name] = None
            deadline = time.monotonic() + spec["terminationGracePeriodSeconds"]
            if pod.popen.poll() is None:
                assert pod.passes(container["lifecycle"]["preStop"])
                pod.popen.terminate()
                assert pod.popen.wait(deadline - time.monotonic()) == 0
        self._api.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()

    def _report(self, path, is_ready):
        now = datetime.now(UTC).isoformat(timespec="seconds")
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
        self.patch(f"{path}/status", {"status": {"phase": "Running", "conditions": [ready]}})
