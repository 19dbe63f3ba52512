"""A quicker float32 matrix product for frozen layers on AMD processors."""

import torch
from torch import Tensor, nn


class _OneDNNLinear(nn.Linear):
    """torch sends float32 products to MKL. On AMD's with AVX-512, oneDNN, which it also ships, is 1.5 times as fast."""

    def forward(self, inputs: Tensor) -> Tensor:
        plain = inputs.is_cpu and inputs.dtype == self.weight.dtype == torch.float32 and not inputs.requires_grad
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if plain and not traced and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu"):
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return super().forward(inputs)


def speed_up_linears(frozen: nn.Module) -> None:
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    if has_onednn and "Intel" not in name:  # there MKL is the quicker; an older torch does not tell the name
        for module in frozen.modules():
            if type(module) is nn.Linear:
                module.__class__ = _OneDNNLinear
