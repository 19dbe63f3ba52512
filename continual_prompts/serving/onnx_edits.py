"""Changes to an exported graph: the `If` that tracing cannot follow, and 8 bits. This needs the `[onnx]` extra."""

import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper
from onnxruntime.quantization import quant_utils, quantize_dynamic


def with_branch(original: ModelProto, names: list[str]) -> ModelProto:
    """A copy with the outputs `names`. Those of `original` are a condition, values if false, and values if true.

    The nodes that only the values if true need will then run only if the condition holds.
    """
    model = copy.deepcopy(original)
    graph = model.graph
    condition, *values = graph.output
    if_false = values[: len(names)]
    if_true = values[len(names) :]
    always = _needed_for(graph, [value.name for value in (condition, *if_false)])
    outer_nodes = [node for node in graph.node if always.intersection(node.output)]
    inner_nodes = [node for node in graph.node if not always.intersection(node.output)]
    choice = helper.make_node(
        "If",
        [condition.name],
        names,
        then_branch=_branch("then", inner_nodes, if_true),
        else_branch=_branch("else", [], if_false),
    )
    outputs = [helper.make_value_info(name, value.type) for name, value in zip(names, if_false, strict=True)]
    outer_shapes = [value for value in graph.value_info if value.name in always]
    for field, items in {"node": [*outer_nodes, choice], "output": outputs, "value_info": outer_shapes}.items():
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    return model


def _needed_for(graph: GraphProto, names: Iterable[str]) -> set[str]:
    """These values, and all that they are computed from. The nodes are in the order in which they run."""
    needed = set(names)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
    return needed


def _branch(name: str, nodes: list[NodeProto], values: list[ValueInfoProto]) -> GraphProto:
    """A branch may read the outer graph's values, but must make its own outputs."""
    copies = [helper.make_node("Identity", [value.name], [f"{name}_{value.name}"]) for value in values]
    outputs = [helper.make_value_info(f"{name}_{value.name}", value.type) for value in values]
    return helper.make_graph([*nodes, *copies], name, [], outputs)


def in_int8(original: onnx.ModelProto, node_names: list[str]) -> onnx.ModelProto:
    """A copy in which those of these nodes that multiply by a weight do so in int8, with scales found at each run.

    It takes one image at a time: a batch would share those scales, and each answer would depend on the others.
    """
    model = copy.deepcopy(original)
    model.graph.ClearField("value_info")  # the quantiser infers the shapes again, and trips over the exporter's
    quant_utils.add_pre_process_metadata(model)  # the exporter has optimised it, so the advice to do that is needless
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,  # x86 without VNNI adds pairs of products in 16 bits, which 8-bit weights can overflow
        )
        quantised = onnx.load(path)
    quantised.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    return quantised
