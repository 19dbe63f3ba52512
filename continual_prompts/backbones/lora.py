"""A LoRA on the image encoder's query and value projections, supplied by peft."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .architectures import role_path


class Lora:
    """A handle on matrices that live inside the encoder's layers. They change nothing until they are trained."""

    def __init__(self, layers: nn.ModuleList, rank: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # a slow import, which most models never need
        from peft.tuners.tuners_utils import BaseTunerLayer

        if any(isinstance(module, BaseTunerLayer) for module in layers.modules()):
            raise ValueError("The base model has an adapter already. Call its merge_and_unload(), or set lora_rank=0.")
        paths = {
            f"layer_{index}/{role}": f"{index}.{role_path(layer, role)}"
            for index, layer in enumerate(layers)
            for role in ("query", "value")
        }
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(paths.values())), layers)
        self.matrices: dict[str, nn.Parameter] = {
            f"lora/{name}/{side}": layers.get_parameter(f"{path}.lora_{side.upper()}.default.weight")
            for name, path in paths.items()
            for side in "ab"
        }
        self.freeze_at({})

    @torch.no_grad()
    def start_training(self) -> None:
        for name, matrix in self.matrices.items():
            if name.endswith("a"):
                matrix.copy_(nn.init.kaiming_uniform_(torch.empty(matrix.shape), a=5**0.5))
            matrix.requires_grad_(True)

    @torch.no_grad()
    def freeze_at(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the values in `tensors`; given none, go back to changing nothing."""
        for name, matrix in self.matrices.items():
            matrix.copy_(tensors[name] if tensors else torch.zeros(())).requires_grad_(False)
            matrix.grad = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: matrix.detach().clone() for name, matrix in self.matrices.items()}
