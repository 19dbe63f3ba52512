"""Grad-CAM (Selvaraju et al., 2017): a picture of the patches that raise a class's score."""

import io
import textwrap
from collections.abc import Sequence
from unicodedata import bidirectional

import torch
from PIL import Image
from torch import Tensor

from ..data.images.inputs import ImageSource, plain_source
from ..data.names import clean_name
from ..methods.abilities import HasFurtherScores
from ..model import ContinualModel
from ..utils.settings import refuse_unknown

PANEL = 3.4  # inches, of 100 pixels
LETTERS = 20  # of a title's line, for each panel
# matplotlib brings the first. Each letter is taken from the first that has it, of those that this machine has.
FONTS = ("DejaVu Sans", "Noto Sans CJK JP", "Arial Unicode MS", "Arial", "Microsoft YaHei", "Malgun Gothic")


def explain(model: ContinualModel, image: ImageSource, label: str | None = None) -> Image.Image:
    """Draw where in an image the model sees a class, by Grad-CAM.

    Args:
        model: Of any method, on a base whose layers take prompts.
        image: One image, of any kind that `predict` takes. Of a clip, the middle frame is drawn.
        label: The class. By default, the model's best one.

    Returns:
        A picture of the image, the class's maps, the runner-up's map and a legend. Its `info` has the "label", its
        "score" and the "caption", and unless the model has one class, the "runner_up" and its "runner_up_score".
        That is the likeliest of the other classes.

    Raises:
        ValueError: If the model lacks that class, or its base only gives features.

    Example:
        ```python
        explain(model, "heron.jpg").save("heron-explained.png")
        ```
    """
    image = plain_source(image)  # an open file is read only once
    frames = model.preprocessing.frames(image)
    (ranking,) = model.predict([image], top_k=len(model.class_names) or 1, threshold=0)  # 0 withholds no label
    scores = {one["label"]: one["score"] for one in ranking}
    label = str(ranking[0]["label"]) if label is None else clean_name(label)
    refuse_unknown("class", [label], model.class_names)
    frame = frames[len(frames) // 2]
    pixel_values = model.preprocess([frame])
    maps = grad_cams(model, pixel_values, model.class_names.index(label))
    caption = f"score {scores[label]:.1%}, rank {list(scores).index(label) + 1} of {len(scores)}"
    info = {"label": label, "score": scores[label], "caption": caption}
    if runner_up := next((name for name in scores if name != label), None):
        title = f"runner-up: {runner_up} ({scores[runner_up]:.1%})"
        maps[title] = grad_cams(model, pixel_values, model.class_names.index(runner_up))["model"]
        info |= {"runner_up": runner_up, "runner_up_score": scores[runner_up]}
    picture = _drawn(frame, maps, label, caption)
    picture.info.update(info)
    return picture


@torch.inference_mode(False)
def grad_cams(model: ContinualModel, pixel_values: Tensor, class_id: int) -> dict[str, Tensor]:
    """For one image, a map [rows, columns] of the model's logit and of each of the method's further scores."""
    backbone = model.method.backbone
    backbone.require_layers("Explaining", "It has no patches to draw.")
    edge = model.preprocessing.size // backbone.image.patch_size
    pixel_values = pixel_values.to(model.device, copy=True).requires_grad_()
    with torch.enable_grad(), backbone.recording_patches() as passes:
        scores = {"model": model.predictor.without_glance().answer(pixel_values).logits[:, class_id]}
        if isinstance(model.method, HasFurtherScores):
            scores |= model.method.further_scores(pixel_values, class_id)

    def grad_cam(score: Tensor) -> Tensor:
        """Summed over the image's passes through the backbone. The patches are each pass's last tokens."""
        gradients = torch.autograd.grad(score, passes, retain_graph=True, materialize_grads=True)
        pairs = zip(passes, gradients, strict=True)
        parts = [tokens[0, -(edge**2) :] @ gradient[0, -(edge**2) :].mean(dim=0) for tokens, gradient in pairs]
        return torch.stack(parts).sum(dim=0).relu().view(edge, edge).detach().cpu()

    return {title: grad_cam(score) for title, score in scores.items()}


def spelled_for(text: str, fonts: Sequence[str]) -> str:
    """`text` with a code in place of each letter that the `fonts` would draw wrongly, and a note if there is one."""
    from matplotlib import __version_info__, font_manager

    known = {code for name in fonts for code in font_manager.get_font(font_manager.findfont(name)).get_charmap()}
    missing = {letter for letter in text if not letter.isprintable() or ord(letter) not in known}
    if __version_info__ < (3, 11):  # Arabic and Hebrew would run backwards
        missing |= {letter for letter in text if bidirectional(letter) in ("R", "AL")}
    note = " (letters that could not be drawn are given as Unicode numbers)" if missing else ""
    return text.translate({ord(letter): f"<U+{ord(letter):04X}>" for letter in missing}) + note


def _drawn(image: Image.Image, maps: dict[str, Tensor], class_name: str, caption: str) -> Image.Image:
    """Under the class's name and the caption: the image, and beside it each map laid over it, and their legend."""
    from matplotlib.figure import Figure  # a slow import, which predicting never needs
    from matplotlib.font_manager import get_font_names

    fonts = [name for name in FONTS if name in get_font_names()]
    panels = 1 + len(maps)
    title = textwrap.fill(spelled_for(class_name, fonts), LETTERS * panels)
    figure = Figure(figsize=(PANEL * panels, PANEL))
    figure.text(0.5, 1.02, f"{title}\n{caption}", ha="center", va="bottom", size=15, family=fonts, parse_math=False)
    row = figure.subplots(1, panels, gridspec_kw={"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.02})
    for axes, name in zip(row, ["image", *maps], strict=True):
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(textwrap.fill(spelled_for(name, fonts), 2 * LETTERS), family=fonts, parse_math=False)
        axes.imshow(image, extent=(0, 1, 0, 1))
    for axes, values in zip(row[1:], maps.values(), strict=True):
        levels = (values / values.max().clamp(min=1e-30)).numpy()
        heat = axes.imshow(levels, "inferno", vmin=0, vmax=1, alpha=0.55, interpolation="bicubic", extent=(0, 1, 0, 1))
    legend = figure.colorbar(
        heat, figure.add_axes((1.01, 0, 0.04 / panels, 1)), label="how much a place raises the score"
    )
    legend.set_ticks([0, 1], labels=["none", "most"])
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100, bbox_inches="tight")  # which grows until the whole title fits
    return Image.open(content).convert("RGB")
