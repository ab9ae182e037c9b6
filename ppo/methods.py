"""Which way of learning a run's settings ask for. Each loads only when it is asked for."""

from ppo.config.settings import DEFAULTS, POOL_SETTINGS, Config, flag
from ppo.errors import InputError
from ppo.runs.method import Method


def method_for(config: Config) -> Method:
    method = _way_of_learning(config)
    if config.track:
        from ppo.interop.tracking import Tracking

        method.reporters = [Tracking(config.track)]
    return method


def _way_of_learning(config: Config) -> Method:
    if config.self_play:
        if config.method:
            raise InputError("--self-play can't be combined with a learned model: choose one.")
        from ppo.selfplay.method import SelfPlay

        return SelfPlay()
    for name in POOL_SETTINGS:
        if getattr(config, name) != getattr(DEFAULTS, name):
            raise InputError(f"{flag(name)} needs --self-play.")
    if config.method:
        from ppo.world.methods import ModelBased, Offline, Planning

        return {"plan": Planning, "model-based": ModelBased, "offline": Offline}[config.method]()
    if config.pretrain:
        from ppo.episodes.cloning import Pretraining

        return Pretraining()
    return Method()
