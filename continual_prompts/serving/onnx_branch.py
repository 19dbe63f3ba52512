"""Puts an `If` into an exported graph, since tracing cannot follow Python's."""

import copy
from collections.abc import Iterable

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper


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
