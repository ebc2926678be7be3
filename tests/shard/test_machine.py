"""Core and memory detection, against made-up /sys and /proc trees."""

import os

import pytest

from shardline_shard.common import machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Two NUMA nodes, interleaved, of four cores with two hardware threads each."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for cpu in range(16):
        at = f"sys/devices/system/cpu/cpu{cpu}"
        write(
            tmp_path,
            {
                f"{at}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}",
                f"{at}/node{cpu % 2}": "",
            },
        )
    return tmp_path


def test_one_thread_per_physical_core(root):
    assert machine.host_partition(0, 1, root) == (set(range(16)), 8)


def test_shards_get_their_own_cores_and_numa_node(root):
    assert machine.host_partition(0, 2, root) == (set(range(0, 16, 2)), 4)
    assert machine.host_partition(1, 2, root) == (set(range(1, 16, 2)), 4)
    assert machine.host_partition(3, 4, root) == ({5, 7, 13, 15}, 2)


def test_threads_are_divided_among_numa_nodes_only_in_equal_shares(root, monkeypatch):
    assert machine.numa_nodes(8, root) == [set(range(0, 16, 2)), set(range(1, 16, 2))]
    assert machine.numa_nodes(7, root) == []
    for cpus in {0, 2, 4, 6}, {0, 2, 4, 1}:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cpus=cpus: cpus)
        assert machine.numa_nodes(4, root) == []


def test_more_shards_than_cores_share_them_all(root):
    assert machine.host_partition(8, 9, root) == (set(range(16)), 1)


def test_cgroup_v2_limits_of_an_ancestor_count(root):
    write(
        root,
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 2000000\nfile 6000000\n",
        },
    )
    assert (machine.host_partition(0, 1, root)[1], machine.free_memory(root)) == (2, 7_000_000)


def test_cgroup_v1_limits_count(root):
    write(
        root,
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 1000000\n",
        },
    )
    assert (machine.host_partition(0, 1, root)[1], machine.free_memory(root)) == (1, 4_000_000)
