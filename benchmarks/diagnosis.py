"""What `run.advice` says of planted faults and of healthy runs.

python -m benchmarks.diagnosis planted|held-out|healthy|whole|cost [NAME ...] [--seeds 1 2 3]

docs/diagnosis.md has the results, and says which sets the checks were tuned on.
"""

import argparse
import contextlib
import io
import tempfile
import time
from functools import partial
from typing import Any
from unittest import mock

import ppo
from benchmarks import examples, faults
from benchmarks.common import ROOT, print_header, print_row
from benchmarks.faults import Bandit, Delayed, spikes, stale, tampered
from ppo.runs.diagnosis import Diagnosis

Settings = dict[str, Any]
# Words of each finding.
KINDS = {
    "frozen": "never changed", "zero": "all zero", "stale": " stale", "no effect": "change nothing",
    "one step": "ended after one step", "huge": "huge values", "flat": "never varied",
    "ignores": "ignores the actions", "rescored": "scores its own", "no gradient": "no gradient",
    "normalizers": "never updated", "low lr": "doesn't move", "high lr": "policy jumps",
    "gamma": "far too short", "no gain": "no better than", "no episode": "No episode ever",
    "rounding": "differ too little",
}  # fmt: skip
EARLY, WHOLE = {"pause_at": 6144, "steps": "1M", "compile": "off"}, {"steps": 20_480}
ZEROS = tampered(obs=lambda _, obs: obs * 0)
FROZEN = tampered(obs=lambda env, _: env.first)
RANDOM_ACTIONS = tampered(action=lambda env, _: env.np_random.integers(env.action_space.n))
NO_ACTIONS = tampered(action=lambda _, action: action * 0)
LOTTERY = tampered(reward=lambda env, _: env.np_random.normal())

# The fault that must be named, the environment, and the settings.
PLANTED: list[tuple[str, Any, Settings]] = [
    ("frozen", "CartPole-v1", FROZEN),
    ("frozen", "Pendulum-v1", tampered(obs=lambda _, obs: obs * 0 + 0.5)),
    ("zero", "CartPole-v1", ZEROS),
    ("zero", "HalfCheetah-v5", ZEROS),
    ("stale", "CartPole-v1", stale(1)),
    ("stale", "Pendulum-v1", {"wrapper": ["DelayObservation(1)"]}),
    ("stale", "HalfCheetah-v5", stale(1)),
    ("no effect", "CartPole-v1", RANDOM_ACTIONS),
    ("no effect", "Pendulum-v1", NO_ACTIONS),
    ("no effect", "HalfCheetah-v5", NO_ACTIONS),
    ("one step", "CartPole-v1", tampered(terminated=lambda *_: True)),
    ("one step", "Pendulum-v1", {"max_episode_steps": 1}),
    ("huge", "CartPole-v1", spikes(1e6, 0.001, 2)),
    ("huge", "Pendulum-v1", spikes(-1e3, 0.01, 0)),
    ("flat", "CartPole-v1", tampered(reward=lambda *_: 0.0) | WHOLE),
    ("flat", "Pendulum-v1", tampered(reward=lambda *_: 1.0) | WHOLE),
    ("ignores", "CartPole-v1", {"policy": faults.Resamples}),
    ("ignores", "Pendulum-v1", {"policy": faults.Resamples}),
    ("rescored", "Pendulum-v1", {"policy": faults.Clips}),
    ("no gradient", "CartPole-v1", {"policy": faults.Detached}),
    ("no gradient", "Pendulum-v1", {"policy": faults.Rounds}),
    ("normalizers", "Pendulum-v1", {"policy": faults.Forgets}),
    ("low lr", "CartPole-v1", {"lr": 1e-6}),
    ("low lr", "Pendulum-v1", {"lr": 1e-8}),
    ("high lr", "CartPole-v1", {"lr": 0.1}),
    ("high lr", "Pendulum-v1", {"lr": 0.05}),
    ("gamma", "CartPole-v1", {"gamma": 0.5}),
    ("gamma", "Pendulum-v1", {"gamma": 0.5}),
    ("gamma", Delayed, {"gamma": 0.8}),
    ("no gain", "CartPole-v1", LOTTERY | WHOLE),
    ("no gain", "Pendulum-v1", LOTTERY | WHOLE),
]
BEACONS, ROAD = f"{ROOT}/envs/beacons.py:Beacons", f"{ROOT}/envs/road.py:Road"
LANDER, DOORKEY = "LunarLanderContinuous-v3", "MiniGrid-DoorKey-5x5-v0"
HELD_OUT: list[tuple[str, Any, Settings]] = [
    ("frozen", "Hopper-v5", FROZEN),
    ("frozen", "Taxi-v4", FROZEN),
    ("frozen", DOORKEY, FROZEN),
    ("zero", "Swimmer-v5", ZEROS),
    ("zero", "Acrobot-v1", ZEROS | {"recurrent": True, "epochs": 1}),
    ("zero", BEACONS, ZEROS),
    ("stale", "Walker2d-v5", stale(1)),
    ("stale", "Reacher-v5", {"wrapper": ["DelayObservation(1)"]}),
    ("stale", "BipedalWalker-v3", stale(1)),
    ("stale", "Taxi-v4", stale(1)),
    ("stale", ROAD, stale(2)),
    ("no effect", "Hopper-v5", NO_ACTIONS),
    ("no effect", "InvertedDoublePendulum-v5", NO_ACTIONS),
    ("no effect", LANDER, NO_ACTIONS),
    ("no effect", "Taxi-v4", RANDOM_ACTIONS),
    ("one step", "Walker2d-v5", tampered(terminated=lambda *_: True)),
    ("one step", "Acrobot-v1", tampered(truncated=lambda *_: True)),
    ("one step", "Taxi-v4", {"max_episode_steps": 1}),
    ("huge", "Hopper-v5", spikes(1e4, 0.002, 7)),
    ("huge", LANDER, spikes(-9999, 0.02, 1)),
    ("huge", "Acrobot-v1", spikes(1e9, 0.0005, 4)),
    ("flat", "Hopper-v5", tampered(reward=lambda *_: 0.0) | WHOLE),
    ("flat", ROAD, tampered(reward=lambda *_: -1.0) | WHOLE),
    ("ignores", "Taxi-v4", {"policy": faults.Resamples}),
    ("ignores", "Hopper-v5", {"policy": partial(faults.Plain, fault="samples")}),
    ("no gradient", "Hopper-v5", {"policy": partial(faults.Plain, fault="std")}),
    ("no gradient", "FrozenLake-v1", {"policy": faults.Unused}),
    ("normalizers", "Reacher-v5", {"policy": partial(faults.Plain, fault="statistics")}),
    ("normalizers", "Acrobot-v1", {"policy": faults.NeverUpdates}),
    ("low lr", "Hopper-v5", {"lr": 1e-7}),
    ("low lr", "LunarLander-v3", {"lr": 3e-6}),
    ("low lr", f"{ROOT}/envs/cartpoles.py:CartPoles", {"lr": 1e-7, "num_envs": 64}),
    ("high lr", "Hopper-v5", {"lr": 0.03}),
    ("high lr", "LunarLander-v3", {"lr": 0.3}),
    ("high lr", "Acrobot-v1", {"lr": 0.05}),
    ("gamma", "InvertedDoublePendulum-v5", {"gamma": 0.1}),
    ("gamma", "Hopper-v5", {"gamma": 0.5}),
    ("gamma", ROAD, tampered(reward=faults.paid_at_the_end) | {"gamma": 0.5}),
    ("gamma", partial(Delayed, 100, shows_choice=True), {"gamma": 0.9}),
    ("no gain", "LunarLander-v3", LOTTERY | WHOLE),
    ("no gain", "Reacher-v5", LOTTERY | WHOLE),
]

STANDARD = """CartPole-v1 Pendulum-v1 Acrobot-v1 MountainCar-v0 MountainCarContinuous-v0
LunarLander-v3 LunarLanderContinuous-v3 BipedalWalker-v3 HalfCheetah-v5 Hopper-v5 Walker2d-v5 Ant-v5
Swimmer-v5 InvertedDoublePendulum-v5 InvertedPendulum-v5 Humanoid-v5 Reacher-v5 Pusher-v5
Blackjack-v1 FrozenLake-v1 Taxi-v4 MiniGrid-DoorKey-5x5-v0""".split()  # noqa: SIM905
POSITIONS = f"{ROOT}/benchmarks/hidden_velocity.py:PositionsOnly"
TEXTBOOK = {"config": ROOT / "examples/textbook.toml"}
THREE_UPDATES = {"callback": lambda run: run.steps < max(6144, 3 * run.steps_per_update)}
HEALTHY: dict[str, tuple[Any, Settings]] = {name: (name, {}) for name in STANDARD} | {
    "LunarLander, no preset": ("LunarLander-v3", {"no_preset": True}),
    "Swimmer, no preset": ("Swimmer-v5", {"no_preset": True}),
    "HalfCheetah, textbook": ("HalfCheetah-v5", TEXTBOOK),
    "Hopper, textbook": ("Hopper-v5", TEXTBOOK),
    "Pong": ("ALE/Pong-v5", {"num_envs": 8, "compile": "off", "pause_at": 2048}),
    "Memory": ("CartPole-v1", {"wrapper": [POSITIONS], "recurrent": True, "minibatch_size": 512}),
    "Stacked": ("CartPole-v1", {"wrapper": [POSITIONS, "FrameStackObservation(4)"]}),
    "Angle alone": ("Pendulum-v1", {"wrapper": [faults.without_last_number]}),
    "Gamma 0.9": ("Pendulum-v1", {"gamma": 0.9}),
    "Greedy": (f"{ROOT}/envs/reach.py:Reach", {"gamma": 0}),
    "Simulator": (f"{ROOT}/envs/cartpoles.py:CartPoles", {"num_envs": 256}),
    "Spread": ("simple_spread_v4", {}),
    "Speaker": ("simple_speaker_listener_v4", {}),
    "Tic-tac-toe": ("tictactoe_v3", {"self_play": True}),
    "Connect Four": ("connect_four_v3", {"self_play": True}),
    "Frozen layers": ("CartPole-v1", {"policy": faults.Frozen}),
    "Plain torch": ("Pendulum-v1", {"policy": faults.Plain}),
    "Sparse, own policy": (f"{ROOT}/envs/maze.py:Maze", {"policy": faults.Net}),
    "Warm-up": ("CartPole-v1", {"lr": lambda progress: 1e-3 * min(1, progress)}),
}
WHOLE_RUNS: dict[str, tuple[Any, Settings]] = {
    "CartPole": ("CartPole-v1", {}),
    "Pendulum": ("Pendulum-v1", {}),
    "Blackjack": ("Blackjack-v1", {}),
    "FrozenLake": ("FrozenLake-v1", {}),
    "Taxi": ("Taxi-v4", {}),
    "MountainCarContinuous": ("MountainCarContinuous-v0", {}),
    "LunarLander, 100k": ("LunarLander-v3", {"steps": "100k"}),
    "Hopper, 50k": ("Hopper-v5", {"steps": "50k"}),
    "Bandit": (Bandit, WHOLE),
    "Bandit, 20 pulls": (partial(Bandit, pulls=20), WHOLE),
    "Bandit with a context": (partial(Bandit, context=3), WHOLE | {"gamma": 0}),
    "Bandit, both": (partial(Bandit, pulls=20, context=3), WHOLE | {"gamma": 0}),
    "Delayed": (Delayed, WHOLE),
    "Begins well": (None, WHOLE | {"init_from": ROOT / "checkpoints/cartpole.safetensors"}),
    "Very short": ("MountainCar-v0", {"steps": 4096}),
} | {name: (None, examples.settings(name)) for name in examples.MEASURES}


def train(env: Any, settings: Settings, seed: int) -> ppo.Run:
    fixed = {"env": env, "seed": seed, "workers": 0, "quiet": True}
    fixed |= {} if "eval_every" in settings else {"eval_episodes": 0}
    given = {name: value for name, value in (fixed | settings).items() if value is not None}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()) as said,
        mock.patch("ppo.runs.checkpointer.draw_curve"),  # which takes as long as a short run
    ):
        run = ppo.train(**given, out=folder)
    if "was skipped" in said.getvalue():
        raise SystemExit(said.getvalue())
    return run


def kinds_in(advice: list[str]) -> list[str]:
    return [next(kind for kind, words in KINDS.items() if words in text) for text in advice]


def planted(cases: list[tuple[str, Any, Settings]], names: list[str], seeds: list[int]) -> None:
    """A return that is no better is no wrong word beside a fault."""
    print_header("Fault", "Environment", "Named, by seed")
    right = wrong = runs = 0
    for kind, env, settings in cases:
        if not names or kind in names:
            settings = settings if "steps" in settings else EARLY | settings
            found = [kinds_in(train(env, settings, seed).advice) for seed in seeds]
            right, runs = right + sum(kind in one for one in found), runs + len(found)
            wrong += sum(bool(set(one) - {kind, "no gain"}) for one in found)
            label = getattr(getattr(env, "func", env), "__name__", env).rpartition(":")[2]
            print_row(kind, label, "; ".join(", ".join(one) or "-" for one in found))
    print(f"\nOf {runs} runs, {right} had their fault named, and {wrong} a wrong one.")


def healthy(cases: dict[str, tuple[Any, Settings]], names: list[str], seeds: list[int]) -> None:
    print_header("Task", "Alarms")
    alarms = 0
    for name in names or cases:
        env, settings = cases[name]
        settings = settings if cases is WHOLE_RUNS else THREE_UPDATES | settings
        found = [train(env, settings, seed).advice for seed in seeds]
        alarms += sum(map(bool, found))
        print_row(name, " ".join(text for advice in found for text in advice) or "-")
    print(f"\nOf {len(names or cases) * len(seeds)} runs, {alarms} had an alarm.")


def cost(names: list[str], seed: int) -> None:
    print_header("Task", "Steps", "Processor time of the checks", "Share of the run's")
    train("CartPole-v1", {"steps": 2048}, seed)  # for the imports
    for env in names or ["CartPole-v1", "Pendulum-v1", "Ant-v5"]:
        spent: list[float] = []
        moments = "on_start", "on_rollout", "on_update", "on_stop", "state_dict"
        timed = {name: _timed(getattr(Diagnosis, name), spent) for name in moments}
        with mock.patch.multiple(Diagnosis, **timed):
            began = time.process_time()
            run = train(env, {"steps": "100k"}, seed)
        share = sum(spent) / (time.process_time() - began)
        print_row(env, f"{run.steps:,}", f"{1000 * sum(spent):.0f} ms", f"{share:.2%}")


def _timed(method: Any, spent: list[float]) -> Any:
    def timed(*args: Any) -> Any:
        began = time.process_time()
        result = method(*args)
        spent.append(time.process_time() - began)
        return result

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["planted", "held-out", "healthy", "whole", "cost"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    if args.part == "cost":
        cost(args.names, args.seeds[0])
    elif args.part in ("planted", "held-out"):
        planted(PLANTED if args.part == "planted" else HELD_OUT, args.names, args.seeds)
    else:
        healthy(HEALTHY if args.part == "healthy" else WHOLE_RUNS, args.names, args.seeds)


if __name__ == "__main__":
    main()
