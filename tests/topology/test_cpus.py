import os

import pytest

from ringway.topology.cpus import Core, cpu_quota, memory_limit, parse_cpu_list, usable_cores

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_cpu_lists():
    assert parse_cpu_list("0-2,8,10-11\n") == [0, 1, 2, 8, 10, 11]
    assert parse_cpu_list("\n") == []


def test_cores_group_their_allowed_threads_by_node(tmp_path):
    files = {"node/node0/cpulist": "0,2,4,6\n", "node/node1/cpulist": "1,3,5,7\n"}
    for cpu in range(8):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}\n"
    lay_out(tmp_path / "sys/devices/system", files)
    cores = usable_cores({0, 4, 1, 5, 6}, tmp_path)
    assert cores == [Core(0, (0, 4)), Core(0, (6,)), Core(1, (1, 5))]


def test_a_machine_that_hides_everything(tmp_path):
    assert usable_cores({3, 4}, tmp_path) == [Core(0, (3,)), Core(0, (4,))]
    assert cpu_quota(tmp_path) is None


def test_this_machine():
    assert {cpu for core in usable_cores() for cpu in core.cpus} == os.sched_getaffinity(0)
    assert cpu_quota() is None or cpu_quota() > 0


@pytest.mark.parametrize(
    ("parent", "own", "quota"),
    [("max", "max", None), ("150000", "max", 1.5), ("400000", "50000", 0.5)],
)
def test_version_2_takes_the_tightest_ancestor(tmp_path, parent, own, quota):
    files = {
        "proc/self/cgroup": "0::/a/b\n",
        "proc/self/mountinfo": V2,
        "sys/fs/cgroup/a/cpu.max": f"{parent} 100000\n",
        "sys/fs/cgroup/a/b/cpu.max": f"{own} 100000\n",
    }
    assert cpu_quota(lay_out(tmp_path, files)) == quota


@pytest.mark.parametrize(("microseconds", "quota"), [("-1", None), ("200000", 2.0)])
def test_version_1_in_a_container_that_sees_only_its_subtree(tmp_path, microseconds, quota):
    files = {
        "proc/self/cgroup": "3:cpuset:/other\n2:cpu,cpuacct:/docker/x/inner\n0::/\n",
        "proc/self/mountinfo": V2 + "31 23 0:27 /docker/x /my\\040cpu ro - cgroup none rw,cpu\n",
        "my cpu/inner/cpu.cfs_quota_us": f"{microseconds}\n",
        "my cpu/inner/cpu.cfs_period_us": "100000\n",
    }
    assert cpu_quota(lay_out(tmp_path, files)) == quota


def test_the_memory_limit_is_the_least_of_the_cgroup_and_its_ancestors(tmp_path):
    v1 = "31 23 0:27 /docker/x /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    files = {
        "proc/self/cgroup": "4:memory:/docker/x\n3:cpu:/c\n0::/a/b\n",
        "proc/self/mountinfo": V2 + v1,
        "sys/fs/cgroup/a/b/memory.max": "max\n",
    }
    assert memory_limit(lay_out(tmp_path, files)) is None
    version_1 = {"sys/fs/cgroup/memory/memory.limit_in_bytes": "300\n"}
    assert memory_limit(lay_out(tmp_path, version_1)) == 300
    assert memory_limit(lay_out(tmp_path, {"sys/fs/cgroup/a/memory.max": "200\n"})) == 200
