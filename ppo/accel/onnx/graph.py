"""Export a step once, with its weights left open and its random draws made inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from ppo.accel.onnx.actor import Draw, Port
from ppo.nn.tracing import hushed, tracing

OPSET = 20
# Each operator's method in NumPy, and its attributes with their defaults.
NORMAL, UNIFORM = ("normal", {"mean": 0.0, "scale": 1.0}), ("uniform", {"low": 0.0, "high": 1.0})
DRAWS: dict[str, tuple[str, dict[str, float]]] = {
    "RandomNormal": NORMAL,
    "RandomNormalLike": NORMAL,
    "RandomUniform": UNIFORM,
    "RandomUniformLike": UNIFORM,
    "Bernoulli": ("uniform", {"low": 0.0, "high": 1.0}),
    "Multinomial": ("gumbel", {"loc": 0.0, "scale": 1.0}),
}


class Graph:
    def __init__(
        self, step: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]
    ) -> None:
        """`step` takes the `inputs` in order, and returns a tensor for each of the `outputs`."""
        model = _exported(step, inputs, outputs)
        graph, weights = model.graph, weights_of(step)
        self.draws = _open_draws(graph)
        used = {name for node in graph.node for name in node.input}
        self._weights = [one.name for one in graph.input if one.name in weights.keys() & used]
        _keep(graph.input, [one for one in graph.input if one.name not in weights])
        self.inputs = {one.name: _port(one) for one in graph.input}
        self.outputs = {one.name: _port(one) for one in graph.output}
        for node in graph.node:  # stack traces, which each worker would be sent
            del node.metadata_props[:]
        del graph.value_info[:]
        self._without_weights = model.SerializeToString()

    def with_weights(self, step: nn.Module) -> bytes:
        """As constants, which the runtime lays out for its kernels."""
        model, weights = onnx.load_from_string(self._without_weights), weights_of(step)
        for name in self._weights:
            array = weights[name].numpy(force=True)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return bytes(model.SerializeToString())


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(module.named_buffers(remove_duplicate=False)) | dict(parameters)


def _exported(
    step: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    with hushed(), tracing(), torch.no_grad():
        # Apart, since on a failure the exporter would try other ways, each for seconds.
        traced = torch.export.export(step, tuple(inputs.values()), strict=False)
        program = torch.onnx.export(
            traced,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program
        graph = program.model.graph
        for name in [name for name in weights_of(step) if name in graph.initializers]:
            weight = graph.initializers.pop(name)  # or the optimizer would fold it in
            weight.const_value = None
            graph.inputs.append(weight)
        program.optimize()
        return program.model_proto


def _open_draws(graph: onnx.GraphProto) -> dict[str, Draw]:
    """The runtime's own draws would depend on which environments share a worker."""
    known = {one.name: one for one in (*graph.input, *graph.value_info, *graph.output)}
    draws: dict[str, Draw] = {}
    nodes = []
    for node in graph.node:
        if node.op_type == "Dropout" or any(one.HasField("g") for one in node.attribute):
            raise NotImplementedError(f"it needs ONNX's {node.op_type}")
        if node.op_type not in DRAWS:
            nodes.append(node)
            continue
        name, (method, defaults) = f"draw {len(draws)}", DRAWS[node.op_type]
        given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        draws[name] = Draw(method, tuple(given.get(key, x) for key, x in defaults.items()))
        like = node.output[0] if node.op_type.startswith("Random") else node.input[0]
        graph.input.append(helper.make_value_info(name, known[like].type))
        nodes += _from_draw(node, name, given, known[node.output[0]].type.tensor_type.elem_type)
    _keep(graph.node, nodes)
    return draws


def _from_draw(
    node: onnx.NodeProto, draw: str, given: Mapping[str, Any], dtype: int
) -> list[onnx.NodeProto]:
    """The nodes that give what `node` did."""
    make, result, nodes = helper.make_node, draw, []
    if node.op_type == "Bernoulli":
        nodes = [make("Less", [draw, node.input[0]], [result := f"{draw} result"])]
    elif node.op_type == "Multinomial":  # the largest of the logits plus Gumbel noise
        if given.get("sample_size", 1) != 1:
            raise NotImplementedError("it draws several choices at once")
        nodes = [make("Add", [draw, node.input[0]], [f"{draw} sum"])]
        nodes += [make("ArgMax", [f"{draw} sum"], [result := f"{draw} result"], axis=1)]
    return [*nodes, make("Cast", [result], list(node.output), to=dtype)]


def _keep(field: Any, wanted: Sequence[Any]) -> None:
    copies = [type(one).FromString(one.SerializeToString()) for one in wanted]
    del field[:]
    field.extend(copies)


def _port(value: onnx.ValueInfoProto) -> Port:
    kind = value.type.tensor_type
    if not (kind.HasField("shape") and all(axis.HasField("dim_value") for axis in kind.shape.dim)):
        raise NotImplementedError(f"the size of its {value.name} varies")
    shape = tuple(axis.dim_value for axis in kind.shape.dim)
    return Port(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type).name)
