"""Charts of a classification experiment, and heat maps. They hold no text of the user's."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from virtstain.pictures.charts import saved
from virtstain.slides.readers.base import Pixels

_COLOURS = ("#555555", "#d1611a", "#0b6fb8", "#1b9e77", "#7b3294", "#c51b7d", "#8c6d1f")
_ACCURACY = "Class-weighted accuracy"


def draw_accuracies(arms: Mapping[str, Sequence[float]]) -> bytes:
    """Each arm's mean and standard deviation, with a line through each fold."""
    figure, axes = _chart("", _ACCURACY)
    axes.plot(list(arms), list(arms.values()), color="#bbbbbb", marker=".", linewidth=0.7)
    for place, folds in enumerate(arms.values()):
        colour = _COLOURS[place % len(_COLOURS)]
        axes.errorbar(place, np.mean(folds), np.std(folds, ddof=1), color=colour, marker="o", capsize=4)
    axes.margins(x=0.1)
    axes.tick_params("x", labelrotation=15 * (len(arms) > 4))
    return saved(figure, "png")


def draw_retention(shares: Sequence[float], arms: Mapping[str, Sequence[float]], spread: bool) -> bytes:
    figure, axes = _chart(
        "Images kept, the most certain first", "Deviation over folds" if spread else _ACCURACY
    )
    for place, (name, values) in enumerate(arms.items()):
        axes.plot(shares, np.array(values, float), color=_COLOURS[place % len(_COLOURS)], label=name)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=8)
    return saved(figure, "png")


def draw_heat(pixels: Pixels, heat: NDArray[np.float64]) -> Pixels:
    """`heat` runs from 0 to 1, at any size."""
    levels = cv2.resize(np.round(255 * heat).astype(np.uint8), pixels.shape[1::-1])
    colours = cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[..., ::-1]
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    return (0.55 * grey + 0.45 * colours).astype(np.uint8)


def _chart(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((4.6, 3.4), dpi=130, layout="tight")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
