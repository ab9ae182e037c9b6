"""Each trainer on a case, as `turns.Contender` starts it. Ours saves and logs; the peers don't."""

import multiprocessing
import os
import sys
import tempfile
from functools import cache, partial
from typing import Any

import gymnasium as gym

from benchmarks.common import CASES, UNEVEN, Case
from benchmarks.turns import Clock
from ppo.utils.machine import available_cores
from ppo.vector.making.factory import EnvFactory

GAMMA, GAE_LAMBDA, LR, MAX_GRAD_NORM = 0.99, 0.95, 3e-4, 0.5
ENDLESS = 10**9


def make_env(name: str) -> gym.Env:
    """The very environment that ours steps, with the same preprocessing and no checker."""
    return EnvFactory(name).build()


def ours(case: Case, workers: str | None = None) -> None:
    import torch  # noqa: F401 (importing is not timed, for any contender)

    import ppo

    shared = {"gamma": GAMMA, "gae_lambda": GAE_LAMBDA, "lr": LR, "max_grad_norm": MAX_GRAD_NORM}
    ppo.train(
        **case._asdict(),
        **shared,
        # The peers share their convolutions between actor and critic, and nothing else.
        separate_critic=bool(case.hidden) and not case.policy,
        lr_schedule="constant",
        auto_defaults=False,
        workers=workers,
        # From the first step, where a run would first take some thousand eagerly.
        compile="on" if case.policy or case.recurrent or not case.hidden else "auto",
        **{"steps": ENDLESS, "seed": 0, "no_preset": True, "quiet": True},
        out=tempfile.mkdtemp(),
        callback=Clock(case.rollout_size),
    )


def sb3(case: Case, vector: str, threads: str) -> None:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO

    torch.set_num_threads(int(threads))
    if case.recurrent:
        _learn(RecurrentPPO, case, vector, "MlpLstmPolicy", lstm_hidden_size=case.hidden[-1])
    else:
        _learn(PPO, case, vector, _own_sb3_policy() if case.policy else None)


def _own_sb3_policy() -> type:
    from stable_baselines3.common.policies import ActorCriticPolicy

    from benchmarks.own_policy import trunk

    class OwnPolicy(ActorCriticPolicy):
        def _build_mlp_extractor(self) -> None:
            super()._build_mlp_extractor()
            self.mlp_extractor.policy_net = trunk(self.features_dim)
            self.mlp_extractor.value_net = trunk(self.features_dim)

    return OwnPolicy


def sbx(case: Case, vector: str) -> None:
    from sbx import PPO

    _learn(PPO, case, vector)


def _learn(algorithm: Any, case: Case, vector: str, policy: Any = None, **shape: int) -> None:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    clock = Clock(case.rollout_size)

    class Timed(algorithm):
        def train(self) -> None:
            super().train()  # which reads its losses back, so JAX has finished too
            clock()

    factories = [partial(make_env, case.env)] * case.num_envs
    Timed(
        policy or ("MlpPolicy" if case.hidden else "CnnPolicy"),
        DummyVecEnv(factories) if vector == "dummy" else SubprocVecEnv(factories, vector),
        n_steps=case.rollout_length,
        batch_size=case.minibatch_size,
        n_epochs=case.epochs,
        learning_rate=LR,
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        max_grad_norm=MAX_GRAD_NORM,
        policy_kwargs={"net_arch": list(case.hidden), **shape},
        seed=0,
        device=case.device,
    ).learn(ENDLESS)


def rejax(case: Case) -> None:
    """On Gymnax's rewrite of the environment, with ten updates in each compiled call."""
    import jax
    from rejax import PPO

    clock = Clock(10 * case.rollout_size)
    algorithm = PPO.create(
        env=case.env,
        num_envs=case.num_envs,
        num_steps=case.rollout_length,
        num_minibatches=case.rollout_size // case.minibatch_size,
        num_epochs=case.epochs,
        learning_rate=LR,
        gamma=GAMMA,
        gae_lambda=GAE_LAMBDA,
        max_grad_norm=MAX_GRAD_NORM,
        ent_coef=0.0,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": case.hidden},
    )

    def ten_updates(state: Any) -> Any:
        return jax.lax.fori_loop(0, 10, lambda _, s: algorithm.train_iteration(s), state)

    # Weak types would change in the first call, and have the second compiled again.
    state = algorithm.init_state(jax.random.PRNGKey(0))
    shapes = jax.eval_shape(ten_updates, state)
    state = jax.tree.map(lambda x, like: jax.numpy.asarray(x, like.dtype), state, shapes)
    advance = jax.jit(ten_updates)
    while True:
        state = jax.block_until_ready(advance(state))
        clock()


def rltools(case: Case, blas: str) -> None:
    """With its approximate tanh, since ours is one too."""
    if blas != "mkl":
        os.environ["RL_TOOLS_DISABLE_MKL"] = "1"
    from rltools import PPO

    def make() -> gym.Env:
        env = make_env(case.env)
        # It insists on these bounds. Relabeling them spares it the time of a wrapper.
        env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
        return env

    clock = Clock(case.rollout_size)
    network = {"HIDDEN_DIM": case.hidden[0], "ACTIVATION_FUNCTION": "FAST_TANH"}
    state = PPO(
        make,
        N_ENVIRONMENTS=case.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=case.rollout_length,
        BATCH_SIZE=case.minibatch_size,
        N_EPOCHS=case.epochs,
        OPTIMIZER_ALPHA=LR,
        GAMMA=GAMMA,
        LAMBDA=GAE_LAMBDA,
        TOTAL_STEP_LIMIT=ENDLESS,
        enable_evaluation=False,
        enable_blas=blas != "no-blas",
        **{f"{part}_{k}": v for part in ("ACTOR", "CRITIC") for k, v in network.items()},
    ).State(0)
    while True:
        state.step()
        clock()


def ceiling(case: Case) -> None:
    """The environments alone under random actions, with no meeting but once in many steps."""
    cores = 1 if case.backend == "native" else min(available_cores(), case.num_envs)
    cores = case.num_envs if case.env == UNEVEN else cores
    clock = Clock(4 * case.rollout_size)
    with multiprocessing.Pool(cores) as pool:
        while True:
            pool.starmap(_step_at_random, [(case, case.num_envs // cores)] * cores, 1)
            clock()


def _step_at_random(case: Case, copies: int) -> None:
    envs, actions = _random_play(case, copies)
    for action in actions:
        for env in envs:
            _, _, terminated, truncated, _ = env.step(action)
            if case.backend != "native" and (terminated or truncated):
                env.reset()


@cache
def _random_play(case: Case, copies: int) -> tuple[list[Any], list[Any]]:
    if case.backend == "native":
        if case.env.startswith("ALE/"):
            import ale_py  # noqa: F401 (it registers its games)
        envs = [gym.make_vec(case.env, copies, "vector_entry_point")]
    else:
        envs = [make_env(case.env) for _ in range(copies)]
    for env in envs:
        env.reset()
    return envs, [envs[0].action_space.sample() for _ in range(4 * case.rollout_length)]


if __name__ == "__main__":
    name, who, *options = sys.argv[1:]
    contenders = ours, sb3, sbx, rejax, rltools, ceiling
    {one.__name__: one for one in contenders}[who](CASES[name], *options)
