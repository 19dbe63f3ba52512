"""The best base, image size and method for each of three budgets. docs/results.md compares them."""

from typing import Any

from ..utils.settings import checked, refuse_unknown

PRESETS = {
    "fast": {"base": "facebook/dinov2-with-registers-small", "method": "lora", "image_size": 112},
    "balanced": {"base": "google/siglip-base-patch16-224", "method": "lora", "image_size": 112},
    "best": {"base": "google/siglip-base-patch16-224", "method": "lora", "image_size": 224},
}
DEFAULT_PRESET = "balanced"


def preset_settings(name: str) -> dict[str, Any]:
    """As a settings file would have them."""
    refuse_unknown("preset", [checked("preset", name, str)], PRESETS)
    return dict(PRESETS[name])
