"""A private podman for tests: its storage is one folder, and its host is a network namespace."""

import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.server import Process, wait_for

# runc, as crun supports no hybrid of cgroups v1 and v2. The limits are below podman's defaults,
# which a process without CAP_SYS_RESOURCE cannot grant.
SETTINGS = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
tmp_dir = "{folder}/tmp"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "{folder}/run"
"""


def run(*command, check=True, **options):
    """Returns the standard output, and shows all the output if the command fails."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result.stdout


class Engine:
    def __init__(self, folder, stack):
        programs = ("podman", "runc", "debootstrap", "docker-compose", "ip", "nsenter")
        if os.geteuid() or not all(map(shutil.which, programs)):
            pytest.skip(f"containers need root, and {', '.join(programs)}")
        self.folder = folder
        (folder / "containers.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "storage.conf").write_text(STORAGE.format(folder=folder))
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "DOCKER_HOST": f"unix://{folder}/api",
        }

        # Bridges, firewall rules and published ports all stay inside this namespace.
        namespace = f"shardline-{os.getpid()}-containers"
        if subprocess.run(["ip", "netns", "add", namespace]).returncode:
            pytest.skip("network namespaces are not allowed here")
        stack.callback(run, "ip", "netns", "delete", namespace)
        run("ip", "-n", namespace, "link", "set", "lo", "up")
        self.on_host = ("nsenter", f"--net=/run/netns/{namespace}")

        # Docker's API, for compose.
        service = "system", "service", "--time=0", self.env["DOCKER_HOST"]
        stack.enter_context(Process(*service, program=(*self.on_host, "podman"), env=self.env))
        stack.callback(self.podman, "rm", "--all", "--force", "--time=0")
        wait_for((folder / "api").exists)

    def podman(self, *args, **options):
        return run(*self.on_host, "podman", *args, env=self.env, **options)

    def compose(self, checkout, *args, **variables):
        return run("docker-compose", *args, cwd=checkout, env=self.env | variables)

    def inspect(self, name, field):
        return self.podman("inspect", "--format={{" + field + "}}", name).strip()

    def remove(self, container):
        subprocess.run(["podman", "logs", container], env=self.env)  # pytest shows them on failure
        self.podman("rm", "--force", "--time=0", container)

    def build(self, context, tag, *options):
        """Builds an image. Only builds get the host's network, which apt and pip need."""
        command = "podman", "build", "--pull-never", "--network=host", "--layers", f"--tag={tag}"
        return run(*command, *options, context, env=self.env)

    def extend(self, image, tag, *packages):
        """Makes an image that has these Debian packages too."""
        install = f"apt-get install -y --no-install-recommends {' '.join(packages)}"
        with tempfile.TemporaryDirectory() as context:
            Path(context, "Dockerfile").write_text(f"FROM {image}\nRUN apt-get update && {install}")
            self.build(context, tag)

    def bootstrap_debian(self, tag):
        """Makes a minimal Debian 12 image, without a registry."""
        root = self.folder / "debian"
        # As in Docker's own Debian images: otherwise dpkg waits for the disk after every file.
        (root / "etc/dpkg/dpkg.cfg.d").mkdir(parents=True)
        (root / "etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")
        run("debootstrap", "--variant=minbase", "bookworm", root)
        # Whatever authority this machine trusts for its package index, pip must trust too.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-ca.pem")
        for package in Path(root, "var/cache/apt/archives").glob("*.deb"):
            package.unlink()
        run("tar", "-cf", f"{root}.tar", "-C", root, ".")
        variables = "PIP_CERT=/etc/host-ca.pem", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.podman("import", *(f"--change=ENV {v}" for v in variables), f"{root}.tar", tag)
        shutil.rmtree(root)
        Path(f"{root}.tar").unlink()
