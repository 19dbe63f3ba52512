"""`Preprocessing` as tensor operations, so that an ONNX file can take images of any size."""

from collections.abc import Callable

import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from ..data.images.preprocessing import Preprocessing


def _bicubic(distances: Tensor) -> Tensor:
    inner = (1.5 * distances - 2.5) * distances * distances + 1
    outer = ((-0.5 * distances + 2.5) * distances - 4) * distances + 2
    return torch.where(distances < 1, inner, outer * (distances < 2))


_FILTERS: dict[int, Callable[[Tensor], Tensor]] = {
    Resampling.BILINEAR: lambda distances: (1 - distances).clamp(min=0),
    Resampling.BICUBIC: _bicubic,
    Resampling.LANCZOS: lambda distances: distances.sinc() * (distances / 3).sinc() * (distances < 3),
}


class Framing(nn.Module):
    """From uint8 [images, height, width, 3] to pixel values.

    ONNX's own Resize cannot both antialias and cut at fractions of a pixel. So each axis is multiplied by a matrix of
    Pillow's weights, which the graph computes from the images' size.
    """

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        if preprocessing.resample not in _FILTERS:
            name = Resampling(preprocessing.resample).name
            raise ValueError(
                f"An ONNX file cannot resize with the filter {name}: pass preprocess=False, or --no-preprocess."
            )
        self.preprocessing = preprocessing
        self.mean = nn.Buffer(torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(preprocessing.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        short_edge = torch.minimum(_number(height), _number(width))
        levels = images.permute(0, 3, 1, 2).float()
        levels = _whole_levels(levels @ self._weights(width, short_edge).T)
        levels = _whole_levels(self._weights(height, short_edge) @ levels)
        levels = levels.flip(1) if self.preprocessing.bgr else levels
        return (levels - self.mean) / self.std

    def _weights(self, edge: int, short_edge: Tensor) -> Tensor:
        """[size, edge]: each source pixel's share in each resized one."""
        size = self.preprocessing.size
        start, stop = self._span(_number(edge), short_edge)
        step = (stop - start) / size
        centres = start + (torch.arange(size) + 0.5) * step
        distances = (torch.arange(edge) + 0.5 - centres.unsqueeze(1)).abs()
        # The filter widens as the image shrinks, which is what antialiases.
        weights = _FILTERS[self.preprocessing.resample](distances / step.clamp(min=1))
        return weights / weights.sum(dim=1, keepdim=True)

    def _span(self, edge: Tensor, short_edge: Tensor) -> tuple[Tensor, Tensor]:
        """The part of an axis that is kept, as in `Preprocessing._centre`."""
        settings = self.preprocessing
        resize = short_edge.clamp(settings.size, max(settings.size, settings.resize))

        def cropped(edge: Tensor) -> tuple[Tensor, Tensor]:
            resized = resize * edge // short_edge if settings.keep_aspect else resize
            start = (resized - settings.size) // 2
            return start * edge / resized, (start + settings.size) * edge / resized

        start, stop = cropped(edge)
        if not settings.keep_long_edge:
            return start, stop
        margin = (cropped(short_edge)[0] - (edge - short_edge) / 2).clamp(min=0)
        return torch.where(edge > short_edge, margin, start), torch.where(edge > short_edge, edge - margin, stop)


def _number(edge: int) -> Tensor:
    """A size as a tensor, so that the export cannot fix its value."""
    return torch.scalar_tensor(edge, dtype=torch.long)


def _whole_levels(levels: Tensor) -> Tensor:
    """Pillow keeps 8 bits after each axis."""
    return (levels + 0.5).floor().clamp(0, 255)
