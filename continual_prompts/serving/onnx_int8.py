"""An exported graph whose transformer layers multiply in 8 bits."""

import copy
import tempfile
from pathlib import Path

import onnx
from onnxruntime.quantization import quant_utils, quantize_dynamic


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
