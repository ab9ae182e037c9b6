"""Training on several ranks: python -m benchmarks.ranks scaling|reduction|namespaces

`namespaces` puts each of two ranks on a network of its own. It needs root and iproute2.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import gymnasium as gym

from benchmarks.common import ROOT, print_header, print_row, python, run_json

TORCHRUN = "-m", "torch.distributed.run"
LOCAL = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
ADDRESSES = "10.213.0.1", "10.213.0.2"
UPDATES = 3
# The weights of the default network on CartPole, and of the convolutions for Atari.
GRADIENT_SIZES = 4_675, 1_687_719


class Waiting(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


def speed(ranks: int) -> float:
    """Default settings, and one worker for each rank."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "--wrapper", "benchmarks/ranks.py:Waiting", "--workers", 1, "--eval-episodes", 0
        run = "--steps", UPDATES * 2048 * ranks, "--out", folder, "--json"
        launch = *TORCHRUN, *LOCAL, "--nproc-per-node", ranks
        return run_json(*launch, "train.py", "CartPole-v1", *flags, *run)["steps_per_second"]


def scaling() -> None:
    print_header("Steps/s of 1 rank", "Of 4 ranks", "Ratio")
    for _ in range(3):
        one, four = speed(1), speed(4)
        print_row(f"{one:.0f}", f"{four:.0f}", f"{four / one:.2f}x")


def time_reductions() -> None:
    """What each rank runs."""
    import torch

    from ppo.runs.ranks import join_group

    group, milliseconds = join_group(), []
    for size in GRADIENT_SIZES:
        gradient, times = torch.zeros(size), []
        for _ in range(200):
            began = time.perf_counter()
            group.add_up(gradient)
            times.append(time.perf_counter() - began)
        milliseconds.append(round(1000 * median(times), 2))
    if not group.rank:
        print(json.dumps(milliseconds))


def reduction() -> None:
    print_header("Ranks", *(f"ms for {size:,} weights" for size in GRADIENT_SIZES))
    for ranks in (2, 4):
        launch = *TORCHRUN, *LOCAL, "--nproc-per-node", ranks
        print_row(ranks, *run_json(*launch, "-m", "benchmarks.ranks", "time_reductions"))


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Two new network namespaces, joined by a virtual cable and to nothing else."""
    names = [f"ppo-{os.getpid()}-{side}" for side in "ab"]

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def across(hosts: list[str], *words: object) -> Any:
    launch = *TORCHRUN, "--nnodes", 2, "--master-addr", ADDRESSES[0], "--master-port", 29500
    nodes = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *python(*launch, "--node-rank", rank, *words)],
            cwd=ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
            stdout=subprocess.PIPE,
        )
        for rank, host in enumerate(hosts)
    ]
    outputs = [node.communicate()[0] for node in nodes]
    if any(node.returncode for node in nodes):
        raise SystemExit("a node failed")
    return json.loads(outputs[0])


def namespaces() -> None:
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        flags = "--seed", 11, "--eval-episodes", 100, "--out", folder, "--json"
        print(across(hosts, "train.py", "--env", "CartPole-v1", *flags))
        print("ms a reduction:", across(hosts, "-m", "benchmarks.ranks", "time_reductions"))


if __name__ == "__main__":
    parts = scaling, reduction, namespaces, time_reductions
    {part.__name__: part for part in parts}[sys.argv[1]]()
