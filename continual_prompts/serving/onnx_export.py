"""A trained model as one ONNX file."""

import copy
import json
import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.images.preprocessing import Preprocessing
from ..methods.registry import METHODS, method_for
from ..model import ContinualModel
from ..predicting.predictor import Predictor, SecondPassPredictor
from ..storage.files import write_atomically
from ..utils.extras import require_extra
from .onnx_framing import Framing

logger = logging.getLogger(__name__)

OUTPUTS = ["logits", "accepted"]
TOLERANCE = 0.01  # of a logit
MAX_BYTES = 2**31  # of a protocol buffer

_IMAGES = "RGB, uint8 [images, height, width, 3], of any size. The graph frames, resizes and normalises them."
_PIXEL_VALUES = (
    "Float32 [images, 3, size, size], as (level - mean) / std. The levels, and the mean and std in the entry "
    "preprocessing, are all on the scale 0 to 255: do not divide by 255. RGB, unless that entry's bgr is true."
)


class _Graph(nn.Module):
    """The model without Python's branches, which tracing cannot follow.

    With two passes it returns whether any image is unsure, the outputs if none is, and the outputs otherwise.
    """

    def __init__(self, predictor: Predictor, framing: Framing | None) -> None:
        super().__init__()
        if isinstance(predictor, SecondPassPredictor) and predictor.threshold == 1:
            predictor = predictor.without_glance()
        self.predictor = predictor
        self.framing = framing or nn.Identity()
        self.input_name = "images" if framing else "pixel_values"
        self.has_two_passes = isinstance(predictor, SecondPassPredictor) and predictor.has_two_passes

    def forward(self, inputs: Tensor) -> list[Tensor]:
        predictor = self.predictor
        pixel_values = self.framing(inputs)
        if not isinstance(predictor, SecondPassPredictor):
            return self._outputs(*predictor.answer(pixel_values)[:2])
        first = predictor.first_pass(pixel_values)
        outputs = self._outputs(first.logits, first.distances)
        if not self.has_two_passes:
            return outputs
        is_unsure = predictor.is_unsure(first.logits)
        rows = is_unsure.nonzero().flatten()
        torch._check(rows.shape[0] > 1)  # or tracing would ask whether they are 0 or 1; the graph serves one too
        return [is_unsure.any(), *outputs, *self._outputs(*predictor.revised(first, rows, pixel_values[rows])[:2])]

    def _outputs(self, logits: Tensor, distances: Tensor) -> list[Tensor]:
        acceptance = self.predictor.state.acceptance
        top_scores = logits.softmax(dim=1).amax(dim=1)
        return [logits, acceptance.accepts(top_scores, distances) if acceptance else top_scores >= 0]


@torch.no_grad()
def export_onnx(
    model: ContinualModel, path: str | os.PathLike[str], *, preprocess: bool = True, int8: bool = False
) -> float:
    """Write the model and its base as one ONNX file, after checking it in onnxruntime.

    The file takes any number of images. Its outputs are `logits`, whose classes are in its metadata entry
    `class_names`, and `accepted`: whether `predict` would give each image a label.

    Args:
        model: A preset's model, or one of RainbowPrompt, SimpleCIL or RanPAC, on any device.
        path: The file to write.
        preprocess: Whether the input is `images`, uint8 [images, height, width, 3] of any size. Otherwise it is
            `pixel_values`, as `model.preprocess` makes them.
        int8: Whether the base's transformer layers compute in 8 bits. On a CPU that is faster, and several answers
            in a hundred change. The file then takes one image at a time, and lacks `calibrate`'s promise.

    Returns:
        The largest difference from our own logits that the file gave, on images of noise.

    Raises:
        ModuleNotFoundError: Without the `[onnx]` extra.
        ValueError: If the method cannot be exported, or the model has no classes or over 2 GB of weights, or its
            base does not allow `preprocess` or `int8`.
        FloatingPointError: If the difference is over 0.01, before any rounding to int8. No file is written then.

    Example:
        ```python
        export_onnx(model, "wildlife.onnx")
        ```
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra("onnx", module, "ONNX files")
    if not model.method.exports_to_onnx:
        able = ", ".join(name for name, one in METHODS.items() if one.method_class.exports_to_onnx)
        raise ValueError(f"{method_for(model.config).name} cannot be exported to ONNX. These methods can: {able}.")
    if int8:
        model.method.backbone.require_layers("int8", "Export it without int8.")
    model = model if model.device == torch.device("cpu") else copy.deepcopy(model).cpu()
    graph = _Graph(model.predictor, Framing(model.preprocessing) if preprocess else None)
    inputs = _noise(model.preprocessing.size, as_images=preprocess)
    expected = graph.predictor.answer(model.preprocess(list(inputs.numpy())) if preprocess else inputs).logits
    exported, layer_nodes = _exported(graph, model.preprocessing, inputs[:2])
    exported.metadata_props.add(key="max_error", value=json.dumps(_promised_error(model.predictor, int8=int8)))
    exported.metadata_props.add(key="threshold", value=json.dumps(model.threshold))
    content = _serialised(exported, graph)
    difference = _largest_difference(content, graph.input_name, inputs, expected)
    if not difference <= TOLERANCE:
        raise FloatingPointError(f"In onnxruntime the logits differ by {difference:.3g}, so no file was written.")
    if int8:
        from .onnx_edits import in_int8  # it imports onnx, which is optional

        content = _serialised(in_int8(exported, layer_nodes), graph)
        difference = _largest_difference(content, graph.input_name, inputs[:1], expected)
    write_atomically(Path(path).expanduser(), content)
    return difference


def _promised_error(predictor: Predictor, *, int8: bool) -> float | None:
    """`calibrate`'s promise covers only the very model that it measured."""
    acceptance = predictor.state.acceptance
    if acceptance is None:
        return None
    if int8 or predictor.is_stale:
        cause = "int8 changes some answers" if int8 else "the model has changed since it was calibrated"
        logger.warning("The file withholds labels by the calibrated limits, but promises no error rate: %s.", cause)
        return None
    return acceptance.max_error


def _noise(size: int, *, as_images: bool) -> Tensor:
    """Three inputs. As images, they need no resampling, where one level rounded otherwise would fail the check."""
    generator = torch.Generator().manual_seed(0)
    if as_images:
        return torch.randint(256, (3, size, size, 3), generator=generator, dtype=torch.uint8)
    return torch.randn(3, 3, size, size, generator=generator)


def _exported(graph: _Graph, preprocessing: Preprocessing, example: Tensor) -> tuple[Any, list[str]]:
    """The `ModelProto`, and the names of the nodes that belong to the base's transformer layers."""
    from onnxscript import optimizer  # which is optional

    takes_images = graph.input_name == "images"
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):  # the exporter's, about its internals
        program: Any = torch.onnx.export(
            graph,
            (example,),
            input_names=[graph.input_name],
            output_names=None if graph.has_two_passes else OUTPUTS,
            dynamic_shapes=[{0: "images", 1: "height", 2: "width"} if takes_images else {0: "images"}],
            dynamo=True,
            verbose=False,
        )
    exported = program.model
    # The exporter leaves a weight that two passes share to be transposed at run time, and so out of reach of int8.
    optimizer.fold_constants(exported, should_fold=lambda node: node.op_type == "Transpose")
    optimizer.remove_unused_nodes(exported)
    weights = (value.const_value for value in exported.graph.initializers.values() if value.const_value)
    if sum(weight.nbytes for weight in weights) >= MAX_BYTES:
        raise ValueError("This model has more than the 2 GB of weights that one ONNX file can hold.")
    layer_nodes = [node.name for node in exported.graph if ".layers." in node.metadata_props.get("namespace", "")]
    for node in exported.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    exported.metadata_props["class_names"] = json.dumps(graph.predictor.state.class_names)
    exported.metadata_props["preprocessing"] = json.dumps(preprocessing.to_dict())
    exported.metadata_props["input"] = _IMAGES if takes_images else _PIXEL_VALUES
    return program.model_proto, layer_nodes


def _serialised(exported: Any, graph: _Graph) -> bytes:
    from .onnx_edits import with_branch  # it imports onnx, which is optional

    return (with_branch(exported, OUTPUTS) if graph.has_two_passes else exported).SerializeToString()


def _largest_difference(content: bytes, input_name: str, inputs: Tensor, expected: Tensor) -> float:
    """Of the logits, for one image and for all."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    logits = [session.run(["logits"], {input_name: batch.numpy()})[0] for batch in (inputs[:1], inputs)]
    differences = [torch.from_numpy(batch) - expected[: len(batch)] for batch in logits]
    return float(torch.cat(differences).abs().max())
