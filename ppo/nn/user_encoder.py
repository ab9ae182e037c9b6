"""A module of the user's in place of the stock encoder."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppo.errors import InputError, suggest, user_code
from ppo.interfaces import Observation, Settings, UserCode
from ppo.nn.batches import blank
from ppo.nn.encoders import Autocasting
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import PLACEHOLDER, accepts, import_object
from ppo.utils.nested import KeyPath, nest

LOOKUPS = nn.functional.embedding, nn.functional.embedding_bag, nn.functional.one_hot
CASTS = Tensor.long, Tensor.int, Tensor.to, Tensor.type


class UserEncoder(Autocasting):
    """The user's module in place of `Encoder`. It gets observations in the structure of its space.

    Categories are long and start at 0. All else is float, but for a set's flags and links, and
    `ids` that it looks up uncast.
    """

    def __init__(self, layout: ObservationLayout, encoder: UserCode, kwargs: Settings) -> None:
        super().__init__()
        self.layout = layout
        for k, leaf in enumerate(layout.leaves):
            if leaf.is_categorical:
                self.register_buffer(f"start_{k}", torch.tensor(leaf.start), persistent=False)
        with user_code("the encoder"):
            # Dropout or batch statistics would keep the update from reproducing the log-probs.
            self.module = _build(encoder, layout.space, kwargs).eval()
            self.ids = _find_ids(self.module, layout)
            with torch.no_grad():
                features = self(nest(layout.space, [blank(x, 2).clone() for x in layout.leaves]))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InputError(f"the encoder gave {found} for 2 rows, where (2, features) is due.")
        self.size = features.shape[1]

    def forward(self, obs: Observation) -> Tensor:
        leaves = self.layout.split(obs)
        for k, leaf in enumerate(self.layout.leaves):
            if leaf.is_categorical:
                leaves[k] = leaves[k] - getattr(self, f"start_{k}")
            elif not leaf.is_index:
                leaves[k] = leaves[k].to(
                    torch.long if self.ids.get(leaf.path) else self._empty.dtype
                )
        with self.precision():
            features = self.module(nest(self.layout.space, leaves, batch=True))
        return features.float() if self.autocasts else features


def _build(encoder: UserCode, space: spaces.Space, kwargs: Settings) -> nn.Module:
    if isinstance(encoder, str):
        if encoder.startswith(PLACEHOLDER):
            raise InputError(
                f"this policy's encoder was an object in a Python program, {encoder}, and can't "
                "be imported.\nPass it again as `encoder`."
            )
        encoder = import_object(encoder)
    if isinstance(encoder, nn.Module):
        if kwargs:
            raise InputError(
                "encoder_kwargs can't be applied to a module that is already made: pass its class."
            )
        return copy.deepcopy(encoder)
    named = [
        p
        for p in inspect.signature(encoder).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    kwargs = _usable(encoder, kwargs, [p.name for p in named])
    takes_space = named and named[0].name not in kwargs and named[0].kind != named[0].KEYWORD_ONLY
    module = encoder(space, **kwargs) if takes_space else encoder(**kwargs)
    if not isinstance(module, nn.Module):
        raise InputError(f"the encoder must be a torch.nn.Module, not {type(module).__name__}.")
    return module


def _usable(encoder: UserCode, kwargs: Settings, known: list[str]) -> Settings:
    """The arguments, less those that a file couldn't hold and a `functools.partial` now brings."""
    lost = [name for name, value in kwargs.items() if PLACEHOLDER in repr(value)]
    for name in kwargs:
        if not accepts(encoder, name):
            raise InputError(
                f"the encoder takes no {name!r}, which encoder_kwargs has.{suggest(name, known)}"
            )
        if name in lost and name not in getattr(encoder, "keywords", {}):
            raise InputError(
                f"the encoder's argument {name} was an object in a Python program, and wasn't "
                f"saved.\nPass it again, as in encoder=functools.partial(MyEncoder, {name}=...)."
            )
    return {name: value for name, value in kwargs.items() if name not in lost}


def _find_ids(encoder: nn.Module, layout: ObservationLayout) -> dict[KeyPath, bool]:
    """The Boxes of integers that it casts back or looks up, and whether each must come as long.

    Standardizing would ruin those. Each is filled with NaN in turn,
    which marks all that is computed from it.
    """
    found = {}
    for marked in layout.leaves:
        if (
            marked.is_index
            or not isinstance(marked.space, spaces.Box)
            or marked.dtype.kind not in "iu"
        ):
            continue
        leaves = [
            torch.zeros_like(blank(leaf, 2))
            if leaf.is_index
            else torch.full((2, *leaf.shape), torch.nan if leaf is marked else 0.0)
            for leaf in layout.leaves
        ]
        watch = _Watch()
        # A fault of the encoder's own shows when it is next called.
        with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
            twin = copy.deepcopy(encoder)  # which may keep something of what it sees
            with watch:
                twin(nest(layout.space, leaves, batch=True))
        if watch.uses:
            found[marked.path] = any(use in LOOKUPS for use in watch.uses)
    return found


class _Watch(TorchFunctionMode):
    """Lists the functions that take NaN for an index, and gives them 0 in its place."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: list[object] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        dtype = getattr(func(*args, **kwargs), "dtype", None) if func in CASTS else None
        if dtype in (torch.int32, torch.int64) or func in LOOKUPS:
            if args[0].isnan().any():
                self.uses.append(func)
            args = args[0].nan_to_num().long(), *args[1:]
        return func(*args, **kwargs)
