"""LoRAs on the image encoder's linear layers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..utils.tensors import Tensors
from .families import role_paths
from .vision import ImageEncoder

ROLES = ("query", "value", "mlp_up", "mlp_down")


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


def with_merged_loras(encoder: ImageEncoder, loras: Sequence[Mapping[str, Tensor]]) -> ImageEncoder:
    """A twin of `encoder` with all the `loras` added to its weights, where they cost no time."""
    twin = encoder.twin()
    targets = _targets(encoder, Placement())
    for name in {name.rpartition("/")[0] for lora in loras for name in lora if name.startswith("lora/")}:
        if name not in targets:
            raise ValueError(f"This version of transformers has no layer for the model's {name}. Upgrade it.")
        own = [lora for lora in loras if f"{name}/a" in lora]
        down = torch.cat([lora[f"{name}/a"].cpu() for lora in own])  # [all ranks, inputs]
        up = torch.cat([lora[f"{name}/b"].cpu() for lora in own], dim=1)  # [outputs, all ranks]
        linear = twin.get_submodule(targets[name])
        weight = linear.get_parameter("weight")
        linear.weight = nn.Parameter(weight + (up.double() @ down.double()).to(weight), requires_grad=False)
    return twin


def _targets(encoder: ImageEncoder, placement: Placement) -> dict[str, str]:
    paths = role_paths(encoder.layers[0])
    return {
        f"lora/layer_{index}/{role}": f"family.layers.{index}.{paths[role]}"
        for index in range(int(placement.lowest * encoder.depth), encoder.depth)
        for role in placement.roles
        if role in paths
    }
