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

from ppo.errors import InputError, RunError, describe, missing_package
from ppo.interfaces import PathLike
from ppo.interop.deployed import Deployed
from ppo.networks.actor_critic import ActorCritic
from ppo.storage.checkpoint import load
from ppo.utils.files import check_writable, write_atomically

if TYPE_CHECKING:
    import onnxruntime

OPSET = 18
PACKAGES = "onnx", "onnxscript", "onnxruntime"
TRACED_ROWS, CHECKED_ROWS = 2, 33


def export(policy: ActorCritic | PathLike, path: PathLike, *, trust: bool = False) -> Path:
    """Write an `ActorCritic`, or the one in a run's folder or file, as deterministic ONNX."""
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise missing_package("export", *missing)
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out needs a name that ends in .onnx, not {path}.")
    if isinstance(policy, str | os.PathLike):
        policy = load(policy, trust=trust)
    if not isinstance(policy, ActorCritic):
        raise InputError(f"only an ActorCritic can be exported, not {type(policy).__name__}.")
    check_writable(path)
    deployed = Deployed(policy)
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
    with _hushed():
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


def _session(model: bytes) -> "onnxruntime.InferenceSession":
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def _samples(deployed: Deployed, rows: int) -> dict[str, np.ndarray]:
    """Inputs like those that the policy has seen. The same `rows` give the same ones."""
    policy, rng, arrays, column = deployed.policy, np.random.default_rng(0), [], 0
    shift, scale = policy.inputs.vector.shift.numpy(), policy.inputs.vector.scale.numpy()
    if policy.actor_view:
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
    if policy.provenance.needs_mask:
        masks = rng.random((rows, policy.action_layout.mask_size)) < 0.7
        arrays.append(masks | ~policy.action_layout.has_choice(masks)[:, None])
    if policy.memory_size:
        arrays.append(rng.uniform(-1, 1, (rows, policy.memory_size)).astype(np.float32))
    return dict(zip(deployed.inputs, arrays, strict=True))


def _compare(policy: ActorCritic, deployed: Deployed, results: list[np.ndarray]) -> None:
    given, twin = _samples(deployed, CHECKED_ROWS), copy.deepcopy(policy).cpu()
    twin.predictor.memory = torch.from_numpy(given["memory"]) if policy.memory_size else None
    obs = deployed.observations.nest(list(given.values())[: len(deployed.leaves)])
    expected = twin.action_layout.split(twin.predict(obs, mask=given.get("mask")))
    expected += [] if twin.predictor.memory is None else [twin.predictor.memory.numpy()]
    for name, ours, theirs in zip(deployed.outputs, expected, results, strict=True):
        slack = 1e-4 * max(1.0, float(np.abs(ours).max())) if ours.dtype.kind == "f" else 0
        close = ours.shape == theirs.shape and np.isclose(ours, theirs, rtol=0, atol=slack)
        if np.mean(close) < 0.9:  # a near tie between two choices may fall either way
            raise RunError(f"the exported model's {name} differs from the policy's; not written.")
