"""A trained model as one ONNX file."""

import copy
import json
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from ..methods.registry import METHODS, method_for
from ..model import ContinualModel
from ..storage.files import write_atomically
from ..utils.extras import require_extra

TOLERANCE = 0.01  # of a logit
MAX_BYTES = 2**31  # of a protocol buffer


class _Graph(nn.Module):
    """The model without Python's branches, which a graph cannot hold."""

    def __init__(self, model: ContinualModel) -> None:
        super().__init__()
        self.predictor = model.predictor

    def forward(self, pixel_values: Tensor) -> Tensor:
        predictor = self.predictor
        if predictor.classifier is None:
            return predictor.classify(pixel_values)["logits"]
        queries, logits = predictor.first_pass(pixel_values)
        if predictor.classifier.second is None or predictor.method.config.second_pass_threshold == 0:
            return logits
        # No batch may be empty, so the least sure image always takes the second pass, and may then discard it.
        unsure = predictor.is_unsure(logits)
        scores = logits.softmax(dim=1).amax(dim=1)
        rows = (unsure | (torch.arange(scores.shape[0]) == scores.argmin())).nonzero().flatten()
        torch._check(rows.shape[0] > 0)
        second = predictor.second_pass(pixel_values[rows], queries[rows], logits[rows])
        return torch.where(unsure.unsqueeze(1), logits.index_copy(0, rows, second), logits)


def export_onnx(model: ContinualModel, path: str | os.PathLike[str]) -> float:
    """Write the graph from `pixel_values` of any batch size to `logits`, with the class names in its metadata.

    It is first run in onnxruntime. The result is the largest difference from our logits that was seen there.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra("onnx", module, "ONNX files")
    if not model.method.exports_to_onnx:
        able = ", ".join(name for name, one in METHODS.items() if one.method_class.exports_to_onnx)
        raise ValueError(f"{method_for(model.config).name} cannot be exported to ONNX. These methods can: {able}.")
    model = model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
    size = model.preprocessing.size
    pixel_values = torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(pixel_values).logits
        content = _serialised(model, pixel_values[:2])
    difference = max(float((_run(content, pixel_values[:rows]) - expected[:rows]).abs().max()) for rows in (1, 3))
    if not difference <= TOLERANCE:
        raise FloatingPointError(f"In onnxruntime the logits differ by {difference:.3g}, so no file was written.")
    write_atomically(Path(path).expanduser(), content)
    return difference


def _serialised(model: ContinualModel, example: Tensor) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # the exporter's, about its own internals
        program = torch.onnx.export(
            _Graph(model),
            (example,),
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_shapes=[{0: "images"}],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model
    if sum(value.const_value.nbytes for value in graph.graph.initializers.values() if value.const_value) >= MAX_BYTES:
        raise ValueError("This model has more than the 2 GB of weights that one ONNX file can hold.")
    for node in graph.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    graph.metadata_props["class_names"] = json.dumps(model.class_names)
    graph.metadata_props["preprocessing"] = json.dumps(model.preprocessing.to_dict())
    return program.model_proto.SerializeToString()


def _run(content: bytes, pixel_values: Tensor) -> Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"pixel_values": pixel_values.numpy()})[0])
