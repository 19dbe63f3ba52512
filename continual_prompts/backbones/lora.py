"""LoRAs on the image encoder's linear layers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..utils.tensors import Tensors
from .families import role_paths
from .vision import ImageEncoder

ROLES = ("query", "value", "mlp_up", "mlp_down")
NEGLIGIBLE = 1e-6  # of a change's largest singular value: what rounding to float32 leaves


class Placement(NamedTuple):
    """Where a LoRA goes."""

    roles: tuple[str, ...] = ROLES
    lowest: float = 0.0  # the share of the layers, from the bottom, that stay as they are


ALL_ATTENTION = Placement(("query", "value"))
UPPER_HALF = Placement(lowest=0.5)  # a step's gradient stops halfway


def has_adapter(encoder: nn.Module) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in encoder.modules())


def has_lora(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("lora/") for name in tensors)


def with_trainable_lora(
    encoder: ImageEncoder, rank: int, placement: Placement
) -> tuple[ImageEncoder, dict[str, nn.Parameter]]:
    """A twin of `encoder` into which peft has injected a LoRA, and that LoRA's matrices by layer and role."""
    from peft import LoraConfig, inject_adapter_in_model  # a slow import, which predicting never needs

    twin = encoder.twin()
    targets = _targets(encoder, placement)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets.values())), twin)
    return twin, {
        f"{name}/{side}": twin.get_parameter(f"{path}.lora_{side.upper()}.default.weight")
        for name, path in targets.items()
        for side in "ab"
    }


def scaled_lora(lora: Mapping[str, Tensor], share: float) -> Tensors:
    """The LoRA that changes each weight by `share` of what `lora` does."""
    return {name: share * matrix if name.endswith("/b") else matrix for name, matrix in lora.items()}


def joined_lora(loras: Sequence[Mapping[str, Tensor]]) -> Tensors:
    """One LoRA, on the CPU, that changes the weights as all of these do together. Each may be among other tensors."""
    names = sorted({name for lora in loras for name in lora if name.startswith("lora/")})
    # a is [ranks, inputs], and b [outputs, ranks]
    return {
        name: torch.cat([lora[name].cpu() for lora in loras if name in lora], dim=int(name.endswith("/b")))
        for name in names
    }


def mean_lora(loras: Sequence[Tensors], shares: Sequence[float]) -> Tensors:
    """Their weighted mean, at their usual size. Unrelated changes are nearly orthogonal, so a plain mean is weak."""
    mean = _compacted(joined_lora(list(map(scaled_lora, loras, shares))))
    usual = sum(share * _size(lora) for lora, share in zip(loras, shares, strict=True))
    return scaled_lora(mean, min(usual / _size(mean), len(loras) ** 0.5)) if _size(mean) else mean


def _size(lora: Tensors) -> float:
    """The Frobenius norm of its change to all layers."""
    pairs = [(lora[f"{layer}/a"].double(), lora[f"{layer}/b"].double()) for layer in _layers(lora)]
    return math.sqrt(sum(float((down @ down.T * (up.T @ up)).sum()) for down, up in pairs))


def _compacted(lora: Mapping[str, Tensor]) -> Tensors:
    """The same change with the least rank, in which a part that was joined several times stands once."""
    compact = {}
    for layer in _layers(lora):
        outputs, up = torch.linalg.qr(lora[f"{layer}/b"].double())
        inputs, down = torch.linalg.qr(lora[f"{layer}/a"].double().T)
        left, sizes, right = torch.linalg.svd(up @ down.T, full_matrices=False)
        rank = max(1, int((sizes > NEGLIGIBLE * sizes[0]).sum()))
        compact[f"{layer}/a"] = (right[:rank] @ inputs.T).float()
        compact[f"{layer}/b"] = (outputs @ left[:, :rank] * sizes[:rank]).float()
    return compact


@torch.inference_mode(False)  # or the next task could not train through these weights
def with_loras(encoder: ImageEncoder, loras: Sequence[Mapping[str, Tensor]], *, compact: bool = False) -> ImageEncoder:
    """A twin of `encoder` with all the `loras` added to its weights, where they cost no time.

    They are added in turn, so that adding one more gives the same bits as adding all afresh.
    In a `compact` twin they run beside the weights, which are then not copied.
    """
    twin = encoder.twin()
    targets = _targets(encoder, Placement())
    for layer in dict.fromkeys(layer for lora in loras for layer in _layers(lora)):
        if layer not in targets:
            raise ValueError(f"This version of transformers has no layer for the model's {layer}. Upgrade it.")
        linear = twin.get_submodule(targets[layer])
        weight = linear.get_parameter("weight")
        downs, ups = ([one[name].to(weight.device) for one in loras if name in one] for name in _sides(layer))
        if compact:
            twin.set_submodule(targets[layer], _WithLora(linear, torch.cat(downs), torch.cat(ups, dim=1)))
            continue
        linear.weight = merged = nn.Parameter(weight.clone(), requires_grad=False)
        for down, up in zip(downs, ups, strict=True):
            merged.addmm_(up, down)
    return twin


class _WithLora(nn.Module):
    down: Tensor
    up: Tensor

    def __init__(self, linear: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs) + inputs @ self.down.float().T @ self.up.float().T


def _layers(lora: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix("/a") for name in lora if name.startswith("lora/") and name.endswith("/a")]


def _sides(layer: str) -> tuple[str, str]:
    return f"{layer}/a", f"{layer}/b"


def _targets(encoder: ImageEncoder, placement: Placement) -> dict[str, str]:
    paths = role_paths(encoder.layers[0])
    return {
        f"lora/layer_{index}/{role}": f"family.layers.{index}.{paths[role]}"
        for index in range(int(placement.lowest * encoder.depth), encoder.depth)
        for role in placement.roles
        if role in paths
    }
