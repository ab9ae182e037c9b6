"""What the actor sees of an observation, when some of its keys are for the critic only."""

from collections.abc import Collection
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from ppo.interfaces import Observation
from ppo.networks.inputs import Normalized
from ppo.networks.keys import actor_layout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import KeyPath, nest


class ActorView(nn.Module):
    columns: Tensor  # the features that the actor sees

    def __init__(self, whole: ObservationLayout, critic_only: Collection[KeyPath]) -> None:
        super().__init__()
        self.whole, self.layout = whole, actor_layout(whole, critic_only)
        self._seen = [leaf.path not in critic_only for leaf in whole.leaves]
        self._seen_images = list(compress(self._seen, [leaf.is_image for leaf in whole.leaves]))
        widths = [0 if leaf.is_image else leaf.width for leaf in whole.leaves]
        columns = np.flatnonzero(np.repeat(self._seen, widths))
        self.register_buffer("columns", torch.from_numpy(columns), persistent=False)

    def forward(self, obs: Normalized) -> Normalized:
        images, raw = compress(obs.images, self._seen_images), compress(obs.raw, self._seen)
        return Normalized(obs.vector.index_select(1, self.columns), list(images), list(raw))

    def with_blanks(self, states: Observation) -> Observation:
        """A whole batch from the actor's keys, for a caller that has no use for the values."""
        given = [torch.as_tensor(values) for values in self.layout.split(states)]
        rows, remaining = given[0].shape[0], iter(given)
        leaves = [
            next(remaining)
            if seen
            else torch.as_tensor(getattr(leaf, "start", 0)).expand(rows, *leaf.shape)
            for leaf, seen in zip(self.whole.leaves, self._seen, strict=True)
        ]
        return nest(self.whole.space, leaves, batch=True)
