"""Limits on cores and memory, in made-up trees of control groups."""

import os

import pytest

from ppo.utils import machine

JOB = "slurm/uid_7/job_9"
# The lines of /proc/self/cgroup and the files. Each limits us to 3 cores and 5,000 bytes.
TREES = {
    "version 2, a job": (
        f"0::/{JOB}/step_0/task_0",
        {
            f"{JOB}/cpu.max": "250000 100000",
            f"{JOB}/memory.max": "9000",
            f"{JOB}/step_0/task_0/cpu.max": "max 100000",
            f"{JOB}/step_0/task_0/memory.max": "max",
            "slurm/memory.max": "5000",
            "slurm/uid_8/memory.max": "1",
        },
    ),
    "version 1, a job": (
        f"5:memory:/{JOB}/step_0\n4:cpuset:/other\n3:cpu,cpuacct:/{JOB}\n1:name=systemd:/a:b\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            f"cpu/{JOB}/cpu.cfs_quota_us": "300000",
            f"cpu/{JOB}/cpu.cfs_period_us": "100000",
            "cpu/other/cpu.cfs_quota_us": "1",
            "cpu/other/cpu.cfs_period_us": "1",
            f"memory/{JOB}/memory.limit_in_bytes": "5000",
            f"memory/{JOB}/step_0/memory.limit_in_bytes": "9223372036854771712",
        },
    ),
    "a container, whose own group is the root": (
        "0::/docker/abc",
        {"cpu.max": "300000 100000", "memory.max": "5000"},
    ),
}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return tmp_path


@pytest.mark.parametrize("name", TREES)
def test_the_tightest_limit_of_any_ancestor_holds(name, tree):
    membership, files = TREES[name]
    for path, text in (files | {"membership": membership}).items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text + "\n")
    assert (machine.available_cores(), machine.total_memory.__wrapped__()) == (3, 5000)


def test_a_system_without_control_groups(tree):
    assert machine.available_cores() == 64 and machine.total_memory.__wrapped__() > 10**8
