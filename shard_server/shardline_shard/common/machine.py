"""The cores and memory that this process may use, container limits included."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def physical_cores(root: Path = Path("/")) -> list[set[int]]:
    """The usable logical CPUs, as one set for each physical core, sorted by NUMA node."""
    return [core for cores in _cores_by_node(root) for core in cores]


def numa_nodes(threads: int, root: Path = Path("/")) -> list[set[int]]:
    """The usable CPUs of each NUMA node, if several can share the threads equally."""
    nodes = _cores_by_node(root)
    if len(nodes) == 1 or threads % len(nodes) or threads // len(nodes) > min(map(len, nodes)):
        return []
    return [set().union(*cores) for cores in nodes]


def _cores_by_node(root: Path) -> list[list[set[int]]]:
    if not hasattr(os, "sched_getaffinity"):
        return [[{core} for core in range(psutil.cpu_count(logical=False) or 1)]]
    nodes: dict[int, dict[str, set[int]]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        siblings = _text(folder / "topology/thread_siblings_list") or str(cpu)
        nodes.setdefault(node, {}).setdefault(siblings, set()).add(cpu)
    return [list(nodes[node].values()) for node in sorted(nodes)]


def host_partition(index: int, count: int, root: Path = Path("/")) -> tuple[set[int], int]:
    """Gives the CPUs and the thread count for shard `index` of the `count` on this host.

    It gets one thread per physical core, because a second hardware thread does not speed up the
    kernels.
    """
    cores = physical_cores(root)
    if count <= len(cores):
        threads = len(cores) // count
        first = index * len(cores) // count
        cores = cores[first : first + threads]
    else:
        threads = 1
    for group in _control_groups(root, "cpu"):
        limit = _text(group / "cpu.max").split() or [
            _text(group / "cpu.cfs_quota_us"),
            _text(group / "cpu.cfs_period_us"),
        ]
        if limit[0].isdigit():
            # Rounded down: a spinning thread that is throttled stalls all the others.
            threads = min(threads, max(1, int(limit[0]) // int(limit[1]) // count))
    return set().union(*cores), threads


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can still allocate, within its cgroup limits."""
    free = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # The page cache counts towards the limit too, but the kernel can reclaim it.
            stat = dict(line.split() for line in _text(group / "memory.stat").splitlines())
            used = sum(
                int(stat.get(key, 0)) for key in ("anon", "shmem", "total_rss", "total_shmem")
            )
            free = min(free, max(0, int(limit) - used))
    return int(free)


def release_freed_memory() -> None:
    """Returns freed heap memory to the system. glibc would keep what loading has freed."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in cgroup v2 or v1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / part for part in (path, *path.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
