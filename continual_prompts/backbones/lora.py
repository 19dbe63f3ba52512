"""A LoRA on the image encoder's query and value projections."""

from collections.abc import Mapping

from torch import Tensor, nn

from .architectures import role_path
from .vision import ImageEncoder


def has_adapter(encoder: ImageEncoder) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in encoder.modules())


def with_trainable_lora(encoder: ImageEncoder, rank: int) -> tuple[ImageEncoder, dict[str, nn.Parameter]]:
    """A twin of `encoder` into which peft has injected a LoRA, and that LoRA's matrices by layer and role."""
    from peft import LoraConfig, inject_adapter_in_model  # a slow import, which predicting never needs

    twin = encoder.twin()
    targets = _targets(encoder)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets.values())), twin)
    return twin, {
        f"{name}/{side}": twin.get_parameter(f"{path}.lora_{side.upper()}.default.weight")
        for name, path in targets.items()
        for side in "ab"
    }


def with_merged_lora(encoder: ImageEncoder, tensors: Mapping[str, Tensor]) -> ImageEncoder:
    """A twin of `encoder` with the LoRA in `tensors` added to its weights, where it costs no time."""
    twin = encoder.twin()
    for name, path in _targets(encoder).items():
        weight = twin.get_parameter(f"{path}.weight")
        change = tensors[f"{name}/b"].cpu().double() @ tensors[f"{name}/a"].cpu().double()
        twin.get_submodule(path).weight = nn.Parameter(weight + change.to(weight), requires_grad=False)
    return twin


def _targets(encoder: ImageEncoder) -> dict[str, str]:
    return {
        f"lora/layer_{index}/{role}": f"layers.{index}.{role_path(layer, role)}"
        for index, layer in enumerate(encoder.layers)
        for role in ("query", "value")
    }
