"""Write a policy as an ONNX model, and check it before it is handed over."""

import contextlib
import copy
import importlib.util
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ppo.errors import InputError, RunError, describe, missing_package, notice
from ppo.interfaces import PathLike, UserCode
from ppo.interop.deployed import Deployed
from ppo.networks.custom import PredictByAct
from ppo.networks.fit import spaces_of
from ppo.networks.provenance import provenance_of
from ppo.storage.checkpoint import load
from ppo.utils.files import check_writable, expand_path, write_atomically

if TYPE_CHECKING:
    import onnxruntime

OPSET = 18
PACKAGES = "onnx", "onnxscript", "onnxruntime"
TRACED_ROWS, CHECKED_ROWS = 2, 33


def export(policy: UserCode, path: PathLike, *, trust: bool = False) -> Path:
    """Write a policy, or the one in a run's folder or file, as deterministic ONNX."""
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise missing_package("export", *missing)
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
    check_writable(path)
    deployed = Deployed(policy, spaces)
    try:
        model = _convert(deployed)
        results = _session(model).run(None, _samples(deployed, CHECKED_ROWS))
    except Exception as error:
        cause = describe(error.__cause__ or error)
        raise RunError(f"this policy can't be expressed in ONNX: {cause:.600}") from error
    _compare(policy, deployed, results)
    try:
        write_atomically(path, model)
    except OSError as error:
        raise RunError(f"can't write {path}: {error.strerror}.") from error
    return path


def describe_model(path: Path) -> str:
    session = _session(path.read_bytes())
    sides = {"in ": session.get_inputs(), "out": session.get_outputs()}
    return "\n".join(
        f"  {side}  {port.name}: {port.type[7:-1]} ({', '.join(map(str, port.shape))})"
        for side, ports in sides.items()
        for port in ports
    )


def _convert(deployed: Deployed) -> bytes:
    tensors = tuple(map(torch.from_numpy, _samples(deployed, TRACED_ROWS).values()))
    batch = torch.export.Dim("batch")
    with _hushed(), _without_validation():
        program = torch.onnx.export(
            deployed,
            tensors,
            input_names=deployed.inputs,
            output_names=deployed.outputs,
            dynamic_shapes=(tuple({0: batch} for _ in tensors),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    model = program.model_proto
    for node in model.graph.node:  # stack traces, with the paths of this machine
        del node.metadata_props[:]
    return bytes(model.SerializeToString())


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that nothing here needs."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _without_validation() -> Iterator[None]:
    """Torch's distributions check their arguments by branching on them, which can't be traced."""
    kind = torch.distributions.Distribution
    before = kind._validate_args  # noqa: SLF001 (it has a setter, and no getter)
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(before)


def _session(model: bytes) -> "onnxruntime.InferenceSession":
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def _samples(deployed: Deployed, rows: int) -> dict[str, np.ndarray]:
    """Inputs like those that the policy has seen. The same `rows` give the same ones."""
    policy, rng, arrays, column = deployed.policy, np.random.default_rng(0), [], 0
    shift, scale = np.zeros(size := deployed.observations.num_features), np.ones(size)
    if deployed.is_stock:
        shift, scale = policy.inputs.vector.shift.numpy(), policy.inputs.vector.scale.numpy()
    if deployed.is_stock and policy.actor_view:
        shift, scale = (values[policy.actor_view.columns.numpy()] for values in (shift, scale))
    for leaf in deployed.leaves:
        space, part = copy.deepcopy(leaf.space), slice(column, column + leaf.width)
        space.seed(0)
        values = np.array([space.sample() for _ in range(rows)], leaf.dtype)
        if leaf.dtype.kind == "f" and not leaf.is_image:  # whose bounds are often far too wide
            values[...] = rng.normal(shift[part], scale[part], (rows, leaf.size)).reshape(
                values.shape
            )
        column += 0 if leaf.is_image else leaf.width
        arrays.append(values)
    if "mask" in deployed.inputs:
        masks = rng.random((rows, deployed.layout.mask_size)) < 0.7
        arrays.append(masks | ~deployed.layout.has_choice(masks)[:, None])
    if deployed.memory_size:
        arrays.append(rng.uniform(-1, 1, (rows, deployed.memory_size)).astype(np.float32))
    return dict(zip(deployed.inputs, arrays, strict=True))


def _compare(policy: UserCode, deployed: Deployed, results: list[np.ndarray]) -> None:
    given, twin = _samples(deployed, CHECKED_ROWS), copy.deepcopy(policy).cpu()
    if not deployed.is_stock:
        twin = PredictByAct(twin, deployed.observations.space, deployed.layout.space)
    twin.predictor.memory = torch.from_numpy(given["memory"]) if deployed.memory_size else None
    obs = deployed.observations.nest(list(given.values())[: len(deployed.leaves)])
    predict = twin.predict if deployed.is_stock else twin
    expected = deployed.layout.split(predict(obs, mask=given.get("mask")))
    expected += [twin.predictor.memory.numpy()] if deployed.memory_size else []
    for name, ours, theirs in zip(deployed.outputs, expected, results, strict=True):
        slack = 1e-4 * max(1.0, float(np.abs(ours).max())) if ours.dtype.kind == "f" else 0
        close = ours.shape == theirs.shape and np.isclose(ours, theirs, rtol=0, atol=slack)
        if np.mean(close) < 0.9:  # a near tie between two choices may fall either way
            raise RunError(f"the exported model's {name} differs from the policy's; not written.")
