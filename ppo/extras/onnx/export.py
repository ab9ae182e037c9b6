"""Write a policy as an ONNX model, and check it before it is handed over."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import truncnorm

from ppo.errors import InputError, RunError, describe, notice
from ppo.extras.onnx.deployed import Deployed
from ppo.interfaces import PathLike, UserCode
from ppo.nn.acting import parts_in
from ppo.nn.batches import to_numpy
from ppo.nn.inputs import ObservationNormalizer
from ppo.nn.memory import Memory
from ppo.nn.predictor import Predictor, predicts_by_act
from ppo.nn.provenance import provenance_of, spaces_of
from ppo.nn.tracing import hushed, tracing
from ppo.spaces.observations import Leaf
from ppo.storage.checkpoint import load
from ppo.utils.files import check_writable, expand_path, write_atomically
from ppo.utils.onnx_runtime import session_for

Arrays = dict[str, np.ndarray]  # a model's inputs or outputs, by name

OPSET = 18
TRACED_ROWS, CHECKED_ROWS, MOST_ELEMENTS = 2, 33, 8
TOLERANCE = 1e-4  # of an output's largest value, or of 1
TIED_ROWS = 3  # a near tie between two choices may fall either way


def export(policy: UserCode, path: PathLike, *, trust: bool = False) -> Path:
    """Write a policy, or the one in a run's folder or file, as deterministic ONNX."""
    path = expand_path(path)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out needs a name that ends in .onnx, not {path}.")
    if isinstance(policy, str | os.PathLike):
        policy = load(policy, trust=trust)
    if not (spaces := spaces_of(policy)):
        raise InputError(
            "only an ActorCritic, or a module from train() or load(), can be exported, not "
            f"{type(policy).__name__}."
        )
    if provenance_of(policy).wrappers:
        notice("note: the model takes observations as they came from the run's wrappers.")
    if not predicts_by_act(policy):
        notice("note: the model follows the policy's act(), and not the predict() that it has.")
    check_writable(path)
    deployed, twin = Deployed(policy, spaces), Predictor(copy.deepcopy(policy).cpu(), spaces)
    _predicted(twin, _samples(deployed, CHECKED_ROWS))  # which refuses a policy that must sample
    try:
        model = _convert(deployed)
        steps = _play(model, deployed)
    except Exception as error:
        cause = describe(error.__cause__ or error)
        raise RunError(f"this policy can't be expressed in ONNX: {cause:.600}") from error
    for given, results in steps:
        _compare(given, results, _predicted(twin, given))
    try:
        write_atomically(path, model)
    except OSError as error:
        raise RunError(f"can't write {path}: {error.strerror}.") from error
    return path


def describe_model(path: Path) -> str:
    session = session_for(path.read_bytes())
    sides = {"in ": session.get_inputs(), "out": session.get_outputs()}
    return "\n".join(
        f"  {side}  {port.name}: {port.type[7:-1]} ({', '.join(map(_size, port.shape))})"
        for side, ports in sides.items()
        for port in ports
    )


def _size(axis: int | str) -> str:
    """The exporter makes up a name for each axis of a set."""
    return str(axis) if isinstance(axis, int) or axis == "batch" else "any"


def _convert(deployed: Deployed) -> bytes:
    tensors = tuple(map(torch.from_numpy, _samples(deployed, TRACED_ROWS).values()))
    shapes: list[dict[int, Any]] = [{0: torch.export.Dim("batch")} for _ in tensors]
    for shape, leaf in zip(shapes, deployed.leaves, strict=False):  # unless the policy fixes them
        shape |= dict.fromkeys(range(1, 1 + leaf.set_axes), torch.export.Dim.AUTO)
    with hushed(), tracing():
        program = torch.onnx.export(
            deployed,
            tensors,
            input_names=deployed.inputs,
            output_names=deployed.outputs,
            dynamic_shapes=(tuple(shapes),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:  # stack traces, with the paths of this machine
        del node.metadata_props[:]
    return bytes(model.SerializeToString())


def _samples(deployed: Deployed, rows: int) -> Arrays:
    """First steps of episodes: inside the observation space, and like what the policy has seen."""
    rng, arrays = np.random.default_rng(0), []
    for leaf in deployed.leaves:
        space = copy.deepcopy(leaf.space)
        space.seed(0)
        if leaf.set_axes and leaf.is_index and not leaf.is_categorical:
            arrays.append(_flags_or_links(leaf, deployed, rows, rng))
        elif leaf.dtype.kind == "f" and not leaf.is_image:  # whose bounds are often far too wide
            arrays.append(_normal_in_bounds(leaf, *_statistics(deployed.policy, leaf), rows, rng))
        else:
            arrays.append(np.array([space.sample() for _ in range(rows)], leaf.dtype))
    if "mask" in deployed.inputs:
        masks = rng.random((rows, deployed.layout.mask_size)) < 0.7
        arrays.append(masks | ~deployed.layout.has_choice(masks)[:, None])
    if deployed.memory_size:
        arrays.append(np.zeros((rows, deployed.memory_size), np.float32))
    return dict(zip(deployed.inputs, arrays, strict=True))


def _flags_or_links(
    leaf: Leaf, deployed: Deployed, rows: int, rng: np.random.Generator
) -> np.ndarray:
    """Of sets of a few elements, which any choice among them has room for."""
    few = min([MOST_ELEMENTS, *filter(None, deployed.layout.choices)])
    if leaf.path == leaf.flags:
        return np.arange(leaf.shape[-1]) < rng.integers(few + 1, size=(rows, *leaf.shape[:-1], 1))
    return rng.integers(
        min(few, leaf.space.high.max() + 1), size=(rows, *leaf.shape), dtype=leaf.dtype
    )


def _statistics(policy: UserCode, leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of a leaf, where a normalizer has them."""
    for normalizer in parts_in(policy, ObservationNormalizer):
        for one in normalizer.elements:
            if one.leaf.path == leaf.path:
                repeats = leaf.size // len(one.shift)
                return np.tile(one.shift.numpy(), repeats), np.tile(one.scale.numpy(), repeats)
        if (own := normalizer.layout.features_of([leaf.path])).sum() == leaf.size:
            return normalizer.vector.shift.numpy()[own], normalizer.vector.scale.numpy()[own]
    return np.zeros(leaf.size), np.ones(leaf.size)


def _normal_in_bounds(
    leaf: Leaf, mean: np.ndarray, std: np.ndarray, rows: int, rng: np.random.Generator
) -> np.ndarray:
    low, high = (bound.ravel().astype(np.float64) for bound in (leaf.space.low, leaf.space.high))
    mean = mean.clip(low, high)
    with np.errstate(over="ignore"):
        below, above = (low - mean) / std, (high - mean) / std
    # A number whose bounds are equal has no such distribution, and gets NaN.
    noise = truncnorm.ppf(rng.random((rows, leaf.size)), below.clip(min=-9), above.clip(max=9))
    values = (mean + std * np.nan_to_num(noise)).clip(low, high)
    return values.astype(leaf.dtype).reshape(rows, *leaf.shape)


def _play(model: bytes, deployed: Deployed) -> list[tuple[Arrays, Arrays]]:
    """The model's inputs and outputs for a step, and with memory for the step after it too."""
    session, given, steps = session_for(model), _samples(deployed, CHECKED_ROWS), []
    for _ in range(2 if deployed.memory_size else 1):
        results = dict(zip(deployed.outputs, session.run(None, given), strict=True))
        steps.append((given, results))
        given = {name: results.get(f"next_{name}", values) for name, values in given.items()}
    return steps


def _predicted(twin: Predictor, given: Arrays) -> list[np.ndarray]:
    """What `predict` gives for the model's inputs, in the order of the model's outputs."""
    if "memory" in given:
        twin.memory = Memory(*given["memory"].shape[::-1])
        twin.memory.table[:] = torch.tensor(given["memory"])
    obs = twin.observations.nest(list(given.values())[: len(twin.observations.leaves)])
    actions = twin.actions.split(twin(obs, mask=given.get("mask")))
    return [*actions, to_numpy(twin.memory.table)] if twin.memory else actions


def _compare(given: Arrays, results: Arrays, expected: list[np.ndarray]) -> None:
    for (name, found), due in zip(results.items(), expected, strict=True):
        if difference := _difference(given, found, due):
            raise RunError(
                f"the exported model's {name} differs from the policy's {difference}.\nNothing "
                "was written. Look for chance, or a value kept in Python, in the policy's code."
            )


def _difference(given: Arrays, found: np.ndarray, due: np.ndarray) -> str | None:
    if found.shape != due.shape:
        return f"in its shape, which is {found.shape} and not {due.shape}"
    slack = TOLERANCE * max(1.0, float(np.abs(due).max())) if due.dtype.kind == "f" else 0
    gaps = np.abs(found.astype(np.float64) - due).reshape(len(due), -1).max(axis=1)
    if (wrong := np.count_nonzero(~(gaps <= slack))) <= TIED_ROWS:
        return None
    row = gaps.argmax()
    with np.printoptions(precision=5, threshold=12):
        inputs = ", ".join(f"{name} {values[row].ravel()}" for name, values in given.items())
        return (
            f"for {wrong} of {len(due)} inputs, by up to {gaps[row]:.3g}.\n"
            f"For {inputs:.400} it gives {found[row]}, and the policy {due[row]}"
        )
