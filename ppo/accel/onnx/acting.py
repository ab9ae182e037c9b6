"""Make a rollout's exported actor, for as long as that acts as the policy does."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ppo.accel.effects import Effects, has_hooks
from ppo.accel.failures import reason_for
from ppo.accel.onnx.actor import CHOSEN, EXTRA, MASK, MEMORY, NEXT_MEMORY, NOISE, ExportedActor
from ppo.accel.onnx.graph import Graph, weights_of
from ppo.accel.onnx.trace import Trace
from ppo.engines.compiler import ACTING_STEP, Compiler
from ppo.engines.select import THREADED_WEIGHTS
from ppo.engines.torch_actor import TorchActor, as_states, flat_tensor
from ppo.errors import InputError, notice_once
from ppo.nn.acting import RESULTS, call_act, method_name, takes_noise
from ppo.nn.batches import actions_tensor
from ppo.nn.random_state import keeping_random_state
from ppo.nn.tracing import tracing
from ppo.utils.nested import nest, walk
from ppo.vector.buffer import StepBuffer
from ppo.vector.flaws import is_usable
from ppo.vector.replay.episode_state import EpisodeState
from ppo.vector.stepper import Collected, Stepper

LEAST_ROWS, MOST_BLOCKS = 4, 16  # a small network takes as long for four rows as for one
MOST_GRAPHS = 3  # each takes seconds to export
MOST_WEIGHTS = 20_000_000
TRIED, TOLERANCE = 4, 1e-3


class NotExportableError(Exception):
    pass


class ActingStep(nn.Module):
    """A policy's `act`, from tensors to tensors."""

    def __init__(self, policy: Any, stepper: Stepper, names: list[str]) -> None:
        super().__init__()
        self.policy, self.training, self._names = policy, False, names
        self._space, self._actions = stepper.env_info.observations.space, stepper.env_info.actions

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_results(*tensors).values())

    def named_results(self, *tensors: Tensor) -> dict[str, Tensor]:
        rows, states = len(tensors[0]), nest(self._space, tensors, batch=True)
        given = dict(zip(self._names, tensors, strict=True))
        inputs = {name: given[name] for name in (MASK, MEMORY, NOISE) if name in given}
        out = call_act(self.policy, rows, states, **inputs)
        scores = [out[name][:, None].float() for name in ("log_pi_a", "v")]
        results = {CHOSEN: torch.cat([flat_tensor(self._actions, out["a"], rows), *scores], dim=1)}
        if MEMORY in given:
            results[NEXT_MEMORY] = out[MEMORY].float().view(given[MEMORY].shape)
        for name, value in out.items():
            is_extra = name not in (*RESULTS, MEMORY) and isinstance(value, Tensor)
            if is_extra and value.shape[:1] == (rows,):
                results[f"{EXTRA}{name}"] = value
        return {name: result.clone() for name, result in results.items()}  # no two are one


class Exporting:
    """Made for one rollout. `actor` is None if the policy is to act in torch."""

    def __init__(
        self, plain: TorchActor, stepper: Stepper, episodes: EpisodeState, compiler: Compiler
    ) -> None:
        self._plain = plain
        self._policy: Any = plain.policy
        self._stepper, self._episodes, self._compiler = stepper, episodes, compiler
        self.actor: ExportedActor | None = None
        if obstacle := self._obstacle():
            notice_once(f"note: the {ACTING_STEP} runs eagerly, since {obstacle}.")
        elif self._is_sound():  # or else the plain loop names the fault
            try:
                self.actor = self._make_actor()
            except NotExportableError as error:
                compiler.distrust(ACTING_STEP, str(error))
            except InputError:  # which the plain loop raises too
                pass
            except Exception as error:
                compiler.distrust(ACTING_STEP, f"it can't be exported: {reason_for(error)}")

    def holds_for(self, steps: Collected) -> bool:
        """Whether the policy scores a rollout as its graph has."""
        is_own = ~steps.buffer.invalid
        is_own.flat[list(steps.late_rows)] = False
        if not (is_same := self._agrees(steps.buffer, is_own)):
            self._compiler.distrust(ACTING_STEP, "its exported graph gave other results")
        return is_same

    def _obstacle(self) -> str | None:
        weights = sum(weight.numel() for weight in self._policy.parameters())
        if weights > MOST_WEIGHTS:
            return "the policy is too large to copy to each worker"
        if weights >= THREADED_WEIGHTS and not self._stepper.can_pause:
            return "with no workers, torch's threads are quicker for a network of this size"
        return "the policy has hooks" if has_hooks(self._policy) else None

    def _is_sound(self) -> bool:
        info, (*leaves, masks) = self._stepper.env_info, self._episodes.states
        with np.errstate(all="ignore"):
            total = sum(weight.numpy(force=True).sum() for weight in self._policy.parameters())
        masks = masks if self._episodes.masked else None
        return math.isfinite(total) and is_usable(info.observations, info.actions, leaves, masks)

    def _make_actor(self) -> ExportedActor:
        inputs, compiler = self._first_block(), self._compiler
        step = ActingStep(self._policy, self._stepper, list(inputs))
        digest, outputs = _traced(step, inputs)
        if digest not in compiler.exported:
            if len(compiler.exported) == MOST_GRAPHS or _traced(step, inputs)[0] != digest:
                raise NotExportableError("a value that it reads keeps changing")
            compiler.exported.append(digest)
        if is_new := digest not in compiler.accelerators:
            with keeping_random_state():
                compiler.accelerators[digest] = Graph(step, inputs, outputs)
        graph, info = compiler.accelerators[digest], self._stepper.env_info
        actor = ExportedActor(
            *(graph.with_weights(step), graph.inputs, graph.outputs, graph.draws),
            seed=int(torch.randint(2**62, (), device="cpu")),
            actions=info.actions,
            name=method_name(self._policy, "act"),
            first_memory=self._plain.first_memory(self._stepper.num_envs),
        )
        if is_new:
            self._try_out(actor)
        return actor

    def _first_block(self) -> dict[str, Tensor]:
        """Where copies may be parted among workers, a few. Otherwise all of them."""
        stepper, (*leaves, masks) = self._stepper, self._episodes.states
        n, info = stepper.num_envs, stepper.env_info
        rows = min(n, max(LEAST_ROWS, n // MOST_BLOCKS)) if stepper.can_pause else n
        states = as_states(info.observations, [leaf[:rows] for leaf in leaves])
        inputs = {f"leaf {k}": leaf for k, (_, leaf) in enumerate(walk(states))}
        if self._episodes.masked:
            inputs[MASK] = torch.from_numpy(masks[:rows])
        if size := getattr(self._policy, "memory_size", 0):
            inputs[MEMORY] = torch.zeros(rows, size)
        if takes_noise(self._policy):
            inputs[NOISE] = torch.from_numpy(info.actions.no_noise((rows,)))
        return inputs

    def _try_out(self, actor: ExportedActor) -> None:
        """On the present states, before any environment gets an action from it."""
        stepper, episodes = self._stepper, self._episodes
        buffer = stepper.next_buffer(episodes.states, 1, episodes.masked)
        actor.bind(buffer, stepper.draw_noise(np.random.default_rng(0), 1, 0))(0)
        if not self._agrees(buffer, ~buffer.invalid):
            raise NotExportableError("its exported graph gave other results")

    @torch.no_grad()
    def _agrees(self, buffer: StepBuffer, is_own: np.ndarray) -> bool:
        """On some flagged steps: the last, and those far out, where two runtimes differ most."""
        info, steps = self._stepper.env_info, np.argwhere(is_own)
        ranked = steps[buffer.log_probs[is_own].argsort()]
        t, rows = np.concatenate([steps[-TRIED:], ranked[:TRIED], ranked[-TRIED:]]).T
        if not len(rows):
            return True
        states = as_states(info.observations, [leaf[t, rows] for leaf in buffer.obs])
        actions = actions_tensor(info.actions, torch.from_numpy(buffer.actions[t, rows]))
        inputs = {MASK: buffer.masks} if buffer.events.masked else {}
        found = {"log_pi_a": buffer.log_probs, "v": buffer.values}
        if buffer.memories:
            inputs[MEMORY], found[MEMORY] = buffer.memories
        given = {name: torch.from_numpy(steps[t, rows]) for name, steps in inputs.items()}
        with keeping_random_state():
            out = call_act(self._policy, len(rows), states, actions, **given)
        return all(_is_close(steps[t, rows], out[name].numpy()) for name, steps in found.items())


def _is_close(found: np.ndarray, due: np.ndarray) -> bool:
    return bool(np.abs(found - due).max() <= TOLERANCE * (1 + np.abs(due).max()))


@torch.no_grad()
def _traced(step: ActingStep, inputs: dict[str, Tensor]) -> tuple[str, list[str]]:
    """The digest of one plain call, which is then taken back, and the names of its results."""
    trace = Trace(weights_of(step) | inputs)
    effects = Effects(step.policy, (), for_gpu=False)
    try:
        with tracing(), effects, trace:
            results = step.named_results(*inputs.values())
    finally:
        effects.undo()
    trace.note(results)
    # A step may leave its distribution on the module, but a graph keeps nothing for the next.
    changed = effects.mutated + effects.lasting(trace.outside, (Tensor, Distribution))
    if trace.obstacle or changed:
        raise NotExportableError(trace.obstacle or f"it changes {changed[0]}")
    if effects.coarsest_rounding:
        raise NotExportableError("it computes in 16 bits")
    return trace.digest, list(results)
