"""What each rank does in `test_distributed.py`. One start serves many checks, since it is slow."""

import atexit
import copy
import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, same_weights
from owncode import named
from toys import MaskedRecall, Slide

import ppo
from ppo.runs.ranks import join_group


def columns(rollout, envs):
    """The part of a rollout that some of its environments took."""
    steps, n = rollout.rewards.shape
    rows = torch.arange(steps * n).reshape(steps, n)[:, envs].flatten()
    parts = {"vals_last": rollout.vals_last[envs]}
    for name, value in vars(rollout).items():
        if isinstance(value, torch.Tensor):
            parts[name] = value[rows]
        elif isinstance(value, np.ndarray) and value.ndim == 2:
            parts[name] = value[:, envs]
    return dataclasses.replace(rollout, **parts)


def assert_equal_on_all(ranks, policy):
    states = ranks.gather(policy.state_dict())
    assert all(torch.equal(value, states[1][name]) for name, value in states[0].items())


def same_step_as_one_rank(ranks, env, engine, recurrent=False):
    with ppo.parallelEnv(env, n=5, seed=0, workers=0) as envs:
        pair = envs.observation_space, envs.action_space
        alone = ppo.ActorCritic(*pair, recurrent=recurrent, seed=0)
        shared = copy.deepcopy(alone)
        options = {"minibatch_size": 1000, "epochs": 3, "entropy_coef": 0.01, "engine": engine}
        options |= {"recompute_advantages": env is Slide, "muon": env is Slide}
        one, many = ppo.PPO(alone, **options), ppo.PPO(shared, **options)
        many.ranks = ranks
        for _ in range(2):
            rollout = ranks.share(ppo.collect_trajectories(envs, alone, 20))
            expected = one.update(rollout)
            # Unequal shares, so that a plain mean of the gradients would be wrong.
            found = many.update(columns(rollout, slice(1, 5) if ranks.rank else slice(0, 1)))
            for name in ("grad_norm", "explained_variance"):
                assert found[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-4)
        for name, value in alone.state_dict().items():
            assert torch.allclose(shared.state_dict()[name], value, atol=2e-5), name
        many.minibatch_size = 16  # one rank now has fewer minibatches, and then no rows at all
        many.update(part := columns(rollout, slice(1, 5) if ranks.rank else slice(0, 1)))
        many.update(dataclasses.replace(part, valid=part.valid & bool(ranks.rank)))
        assert_equal_on_all(ranks, shared)


def runs_stop_and_resume_as_one(ranks):
    os.mkdir(f"machine-{ranks.rank}")
    os.chdir(f"machine-{ranks.rank}")  # no shared disk
    settings = SMALL | {"steps": 640, "target_kl": 1e-4}
    whole = ppo.train(Slide, out="whole", **settings)
    assert whole.metrics["steps"] == [128, 256, 384, 512, 640] and whole.policy.trained_steps == 640
    assert_equal_on_all(ranks, whole.policy)
    first, second = ranks.gather(whole.envs.tracker.state.states[0])
    assert not np.isin(first, second).any()

    def stop_one(run):
        return not (ranks.rank == 1 and run.steps == 256)

    assert ppo.train(Slide, out="cut", callback=stop_one, **settings).steps == 256
    assert same_weights(ppo.train(resume="cut", quiet=True).policy, whole.policy)
    assert sorted(os.listdir()) == ([] if ranks.rank else ["cut", "whole"])
    with pytest.raises(ppo.InputError, match="already holds a run"):
        ppo.train(Slide, out="whole", **settings)


def own_code_stays_equal_and_resumes(ranks):
    own = {"policy": named("Normalizing"), "learner": named("Cautious"), "callback": named("Bonus")}
    settings = SMALL | own | {"steps": 512, "eval_every": 256, "eval_episodes": 2}
    whole = ppo.train(Slide, out="own", **settings)
    assert_equal_on_all(ranks, whole.policy)
    assert len(set(ranks.gather(whole.learner.level.item()))) == 1
    assert len(set(ranks.gather(whole.metrics[-1]["eval_return"]))) == 1
    ppo.train(Slide, out="own-cut", pause_at=256, **settings)
    assert same_weights(ppo.train(resume="own-cut", quiet=True).policy, whole.policy)


def print_gloo_threads(when):
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    print(f"gloo runs {when}: {any('gloo' in name for name in names)}")


if __name__ == "__main__":
    atexit.register(print_gloo_threads, "at exit")  # registered first, so it runs last
    ranks = join_group()
    assert ranks.size == 2
    print_gloo_threads("at first")
    for engine in ("compiled", "torch"):
        same_step_as_one_rank(ranks, Slide, engine)
    same_step_as_one_rank(ranks, MaskedRecall, "torch", recurrent=True)
    runs_stop_and_resume_as_one(ranks)
    own_code_stays_equal_and_resumes(ranks)
