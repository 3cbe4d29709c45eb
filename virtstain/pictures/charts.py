"""Charts of scores, as PNG or JPEG bytes. They hold no text of the user's."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from virtstain.geometry import Box


def draw_distribution(scores: Sequence[float], chance: Sequence[float], control: Sequence[float]) -> bytes:
    figure = Figure((6, 2.8), dpi=130, layout="tight")
    axes = figure.add_subplot(xlim=(0, 1), xlabel="CW-SSIM", ylabel="Fields")
    bins = np.linspace(0, 1 + 1e-9, 41).tolist()
    axes.hist(chance, bins, color="#999999", alpha=0.6, label="Chance (shuffled fields)")
    axes.hist(scores, bins, color="#0b6fb8", alpha=0.7, label="Virtual stain")
    if control:
        axes.hist(control, bins, color="#d1611a", histtype="step", linewidth=1.5, label="Untranslated source")
    axes.legend(frameon=False, fontsize=8)
    axes.locator_params("y", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    return saved(figure, "png")


def draw_score_map(thumbnail: bytes, bounds: Box, boxes: Sequence[Box], scores: Sequence[float]) -> bytes:
    figure = Figure((7, 6.2 * min(max(bounds.height / bounds.width, 0.4), 1.4)), dpi=130, layout="tight")
    axes = figure.add_subplot()
    axes.imshow(Image.open(io.BytesIO(thumbnail)), extent=(bounds.x, bounds.right, bounds.bottom, bounds.y))
    squares = PatchCollection(
        [Rectangle((b.x, b.y), b.width, b.height) for b in boxes], cmap="viridis", alpha=0.55
    )
    squares.set(array=np.array(scores), clim=(0.3, 1))
    axes.add_collection(squares)
    if len(boxes) <= 120 and max(bounds.shape) <= 16 * boxes[0].width:
        for box, score in zip(boxes, scores, strict=True):
            centre = box.x + box.width / 2, box.y + box.height / 2
            label = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1}
            axes.text(*centre, f"{score:.2f}", ha="center", va="center", fontsize=7, bbox=label)
    axes.tick_params(labelsize=7)
    figure.colorbar(squares, label="CW-SSIM", shrink=0.7, extend="min")
    return saved(figure, "jpeg")


def saved(figure: Figure, kind: str) -> bytes:
    encoded = io.BytesIO()
    figure.savefig(encoded, format=kind)
    return encoded.getvalue()
