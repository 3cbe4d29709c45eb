"""Line charts side by side, as PNG bytes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from virtstain.pictures.charts import saved

Line = tuple[Sequence[float], Sequence[float | None]]
_FEW_POINTS = 30


def draw_curves(
    panels: Mapping[str, Mapping[str, Line]], across: str, up: str = "", logarithmic: str | None = None
) -> bytes:
    """Panels by their titles, and their lines by their names. `logarithmic` is a panel's title."""
    figure = Figure((4.6 * len(panels), 3.6), dpi=110, layout="tight")
    for number, (title, lines) in enumerate(panels.items(), 1):
        scale = "log" if title == logarithmic else "linear"
        axes = figure.add_subplot(1, len(panels), number, title=title, xlabel=across, ylabel=up, yscale=scale)
        drawn = [
            axes.plot(x, np.array(y, float), marker="." if len(x) <= _FEW_POINTS else "", linewidth=1.2)[0]
            for x, y in lines.values()
        ]
        for text in axes.legend(drawn, [f" {name[:60]}" for name in lines], fontsize=7).get_texts():
            text.set_parse_math(False)
        axes.spines[["top", "right"]].set_visible(False)
    return saved(figure, "png")
