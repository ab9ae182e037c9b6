"""Each trainer on a case of `benchmarks.gpu`, as `turns.Contender` starts it."""

import os
import sys

from benchmarks import contenders, simulators
from benchmarks.common import Case
from benchmarks.turns import Clock
from ppo.utils.machine import available_cores

CASES = {
    "H": Case("CartPole-v1", 4096, 32, 32_768, 4),
    "Pong-64": Case("ALE/Pong-v5", 64, 32, 256, 3, hidden=(), backend="native"),
}


def contend(name: str, who: str, device: str) -> None:
    case = CASES[name]._replace(device=device)
    match name, who:
        case "H", "ours":
            simulators.train_ours(device, "auto", contenders.ENDLESS, Clock(case.rollout_size))
        case "H", "rsl_rl":
            clock = Clock(case.rollout_size)
            runner = simulators.rsl_rl_runner(device)
            while True:
                runner.learn(1)
                clock()
        case "H", "rejax":
            # It shares the GPU, and must fail if JAX can't use it.
            os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_PLATFORMS=device)
            contenders.rejax(case)
        case _, "ours":
            contenders.ours(case)
        case _, "sb3":
            contenders.sb3(case, "fork", "1" if device == "cuda" else str(available_cores()))
        case _, "alone":
            contenders.ceiling(case)


if __name__ == "__main__":
    contend(*sys.argv[1:])
