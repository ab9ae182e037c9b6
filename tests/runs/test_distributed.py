"""Several ranks train one policy."""

import csv
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import ROOT, finish, start, wait_until

import ppo
from ppo.runs.ranks import join_group


def start_ranks(*words):
    """Two ranks with no launcher, which would otherwise end the survivor by itself."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [start(*words, env=shared | {"RANK": str(rank)}) for rank in range(2)]


def torchrun(*words):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"
    address = "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    return finish(start(*launcher, *address, ROOT / "train.py", *words))


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one_keep_equal_weights_and_resume_exactly():
    for status, output, errors in map(finish, start_ranks(ROOT / "tests/runs/ranks.py")):
        assert status == 0, errors
        # A thread that is left would abort the rank as it exits, though only now and then.
        assert "gloo runs at first: True" in output or sys.platform != "linux"
        assert "gloo runs at exit: False" in output


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_promptly_and_torchrun_resumes_it():
    flags = "--env toys:Slow --num-envs 1 --rollout-length 8 --workers 0 --out run --seed 0"
    first, second = start_ranks(ROOT / "train.py", *flags.split(), "--eval-episodes", 1)
    try:
        wait_until(Path("run/metrics.csv").exists)
    finally:
        second.kill()
    killed_at = time.monotonic()
    status, _, errors = finish(first)
    finish(second)
    assert time.monotonic() - killed_at < 20
    assert status == 1 and "lost another rank" in errors and "Traceback" not in errors
    saved = ppo.load("run").trained_steps
    assert f"saved up to step {saved:,}" in errors

    status, output, errors = torchrun("--resume", "run", "--steps", saved + 32, "--json")
    assert status == 0 and output.count("run_dir") == 1 and "afresh" not in errors, errors
    with open("run/metrics.csv") as file:
        assert [int(row["steps"]) for row in csv.DictReader(file)] == [*range(16, saved + 33, 16)]
    alone = ppo.train(resume="run", steps=saved + 40, quiet=True)
    assert alone.steps == saved + 40 and "ranks 2 -> 1" in Path("run/config.toml").read_text()


SLOW_START = """
import datetime, time, torch.distributed as dist, ppo
dist.init_process_group("gloo")
import ppo.episodes.cloning, ppo.features
ppo.runs.checkpointer.draw_curve = lambda *_: None
ppo.train("toys:Match", steps=8, rollout_length=1, workers=0, eval_episodes=0, out="warm")
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
ppo.episodes.cloning.pretrain = lambda *_: time.sleep(5)
ppo.train("toys:Match", steps=8, rollout_length=1, workers=0, eval_episodes=0, pretrain="demos")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_work_on_the_first_rank_may_outlast_the_groups_timeout():
    for status, _, errors in map(finish, start_ranks("-c", SLOW_START)):
        assert status == 0, errors


def test_a_rank_takes_its_gpu_before_it_joins(monkeypatch):
    calls = []
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", calls.append)
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    monkeypatch.setattr("torch.distributed.init_process_group", calls.append)
    monkeypatch.setattr("ppo.runs.ranks.TorchProcessGroup", lambda: None)
    join_group()
    assert calls == [1, "cpu:gloo,cuda:nccl"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_learn_over_nccl():
    status, _, errors = torchrun("--env", "toys:Match", "--device", "cuda", "--out", "run")
    assert status == 0, errors
    assert ppo.evaluate("run", "toys:Match").mean == 5
