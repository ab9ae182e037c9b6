"""Torch refuses to trace its recurrent modules, so a compiled step sees others in their place."""

from torch import nn

from ppo.nn.trunk import Trunk

# The same methods, in classes that torch doesn't know.
TWINS: dict[type, type] = {
    kind: type(kind.__name__, (nn.RNNBase,), dict(vars(kind))) for kind in (nn.RNN, nn.GRU, nn.LSTM)
}


class StandIns:
    """They are in place inside each `with` block."""

    def __init__(self, modules: list[nn.Module]) -> None:
        trunks = [m for m in modules if isinstance(m, Trunk) and m.lstm is not None]
        stock = [trunk.lstm for trunk in trunks]
        self.users_layers = [m for m in modules if isinstance(m, nn.RNNBase) and m not in stock]
        self._kinds = [(m, type(m)) for m in self.users_layers if type(m) in TWINS]
        self._trunks: list[tuple[dict[str, object], object]] = []
        if trunks:
            from ppo.accel.lstm import stand_in  # which loads numba

            self._trunks = [(vars(trunk), stand_in(trunk.lstm)) for trunk in trunks]

    def __enter__(self) -> None:
        for attributes, lstm in self._trunks:
            attributes["lstm"] = lstm  # hides the module of that name
        for module, kind in self._kinds:
            module.__class__ = TWINS[kind]

    def __exit__(self, *error: object) -> None:
        for attributes, _ in self._trunks:
            del attributes["lstm"]
        for module, kind in self._kinds:
            module.__class__ = kind
