"""Coverage against error, as SVG. It needs no matplotlib, which only benchmarks install."""

from collections.abc import Sequence

from ..evaluation.report import Coverage

WIDTH, HEIGHT = 640, 300
LEFT, RIGHT, TOP, BOTTOM = 64, 616, 14, 254  # of the axes
_ERROR_RANGES = (0.02, 0.04, 0.08, 0.12, 0.2, 0.4, 0.6, 0.8, 1.0)  # each divides into four round steps


def coverage_plot(curve: Sequence[Coverage], calibrated: Coverage | None) -> str:
    points = [point for point in curve if point.coverage >= 0.05]  # a handful of images would only show luck
    highest = max(point.error for point in [*points, *filter(None, [calibrated])])
    error_range = next(limit for limit in _ERROR_RANGES if limit >= highest)

    def x(coverage: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * coverage:.1f}"

    def y(error: float) -> str:
        return f"{BOTTOM + (TOP - BOTTOM) * error / error_range:.1f}"

    parts = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        error = share * error_range
        parts += [
            f'<path d="M{LEFT} {y(error)}H{RIGHT}" stroke="#d5dae1"/>',
            f'<text x="{LEFT - 8}" y="{y(error)}" dy="4" text-anchor="end">{100 * error:g}%</text>',
            f'<text x="{x(share)}" y="{BOTTOM + 20}">{share:.0%}</text>',
        ]
    line = " ".join(f"{x(point.coverage)},{y(point.error)}" for point in points)
    parts += [
        f'<polyline points="{line}" fill="none" stroke="#2563eb" stroke-width="2"/>',
        f'<circle cx="{x(points[-1].coverage)}" cy="{y(points[-1].error)}" r="3" fill="#2563eb"/>',
        f'<text x="{x(0.5)}" y="{HEIGHT - 4}">images that get a label</text>',
        f'<text transform="translate(14 {y(error_range / 2)}) rotate(-90)">labels that are wrong</text>',
    ]
    if calibrated:
        across = x(calibrated.coverage)
        anchor, offset = ("end", -9) if calibrated.coverage > 0.25 else ("start", 9)
        parts += [
            f'<circle cx="{across}" cy="{y(calibrated.error)}" r="5" fill="#ea7317"/>',
            f'<text x="{across}" y="{y(calibrated.error)}" dx="{offset}" dy="-8" text-anchor="{anchor}" '
            'fill="#b4530a">saved threshold</text>',
        ]
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Coverage against error"'
    return f'<svg {frame} text-anchor="middle" fill="#1c2430">{"".join(parts)}</svg>\n'
