"""A second device for machines that have only a CPU. It refuses what a GPU refuses.

Its tensors are ordinary ones whose memory carries a mark. What is computed from marked memory is marked too.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cpu", 1)  # of the CPU's type, so that autocast and the optimisers accept it

_TAKE_CPU_INDICES = ("__getitem__", "__setitem__", "index_put", "index_put_")
_CROSS_DEVICES = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "_parse_to")


class PretendDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in ("to", "cpu"):
            return _moved(function, arguments, options)
        tensors = _tensors_in(arguments[0] if name == "__deepcopy__" else (arguments, *options.values()))
        is_there = any(map(_is_marked, tensors))
        if is_there and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        if is_there and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the pretend device cannot become a NumPy array.")
        if is_there and name not in _CROSS_DEVICES:
            _refuse_mixing(name, tensors)
        result = function(*arguments, **options)
        if options.get("device") is not None:
            is_there = torch.device(options["device"]) == DEVICE
        if is_there and name not in _CROSS_DEVICES:
            for tensor in _tensors_in(result):
                _mark(tensor)
        return result


def _refuse_mixing(name, tensors):
    """A single number may stay on the CPU, and so may the indices into a tensor on the device."""
    if name in _TAKE_CPU_INDICES and _is_marked(tensors[0]):
        tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
    if any(tensor.ndim > 0 and not _is_marked(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} expected all tensors to be on the same device.")


def _moved(function, arguments, options):
    tensor, *targets = [*arguments, *options.values()]
    goes_there = _is_marked(tensor) and function.__name__ == "to"
    for target in targets:
        if isinstance(target, Tensor):
            goes_there = _is_marked(target)
        elif isinstance(target, str | torch.device):
            goes_there = torch.device(target) == DEVICE
    result = function(*arguments, **options)
    if goes_there != _is_marked(tensor):
        result = result.clone()
    elif not options.get("copy") and result.dtype == tensor.dtype:
        return tensor
    return _mark(result) if goes_there else result


def _tensors_in(values):
    if isinstance(values, Tensor):
        return [values]
    return [tensor for value in values for tensor in _tensors_in(value)] if isinstance(values, list | tuple) else []


def _is_marked(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_pretend_device")


def _mark(tensor):
    tensor.untyped_storage().is_on_pretend_device = True
    return tensor
