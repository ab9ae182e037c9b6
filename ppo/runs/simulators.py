"""The settings that follow from a simulator, where the user has given none."""

from ppo.config.settings import DEFAULTS
from ppo.interfaces import EnvSource, Settings
from ppo.vector.making.simulators import Maker, attribute, is_simulator
from ppo.vector.parallel import parallelEnv

COPIES = 1024  # for a function that has no number of its own
SHORTEST_ROLLOUT = 32
MINIBATCHES = 16  # in an epoch, as at the usual defaults
MANY_ROWS, FEW_EPOCHS = 16_384, 4  # fresh steps are cheap here, and worth more than more passes
UPDATES = 50


def made_simulator(env: EnvSource) -> EnvSource:
    """The simulator that `env` is or holds, or None."""
    if isinstance(env, parallelEnv):
        return env.vector_env if env.stepper.on_tensors else None
    return env if is_simulator(env) else None


def simulator_defaults(given: Settings) -> Settings:
    """Empty for any other environment."""
    env = given.get("env")
    if (made := made_simulator(env)) is not None:
        copies, device = int(attribute(made, "num_envs")), attribute(made, "device")
    elif maker := Maker.of(env, given.get("env_kwargs")):
        copies, device = given.get("num_envs") or _own_count(maker), maker.default("device")
    else:
        return {}
    sizes = _sizes(copies, given.get("rollout_length"))
    return {"num_envs": copies, "device": _place(device)} | sizes


def _place(device: object) -> str:
    """With none named, a function that takes one gets a GPU, and the policy goes where it is."""
    if device in (None, "auto"):
        return "auto"
    # Rank 0 decides for all, and plain "cuda" gives each rank its own GPU.
    return str(device).removesuffix(":0") if str(device).startswith("cuda") else "cpu"


def _own_count(maker: Maker) -> int:
    if maker.needs("num_envs"):
        return COPIES
    own = maker.default("num_envs")
    return own if isinstance(own, int) and own > 1 else DEFAULTS.num_envs


def _sizes(copies: int, length: int | None) -> Settings:
    """Up to 8 copies, these are the usual defaults."""
    if copies <= DEFAULTS.num_envs:
        return {}
    usual_rows = DEFAULTS.num_envs * DEFAULTS.rollout_length
    length = length or max(SHORTEST_ROLLOUT, usual_rows // copies)
    rows = copies * length
    return {
        "rollout_length": length,
        "minibatch_size": max(DEFAULTS.minibatch_size, -(-rows // MINIBATCHES)),
        "epochs": FEW_EPOCHS if rows >= MANY_ROWS else DEFAULTS.epochs,
        "steps": max(DEFAULTS.steps, UPDATES * rows),
    }
