"""What each preset trains, and how. Weights and rates are CycleGAN's (Zhu et al. 2017) unless noted."""

import math

from virtstain.errors import UsageError
from virtstain.geometry import ceil_div
from virtstain.slides.provenance import Record
from virtstain.training.options import Preset, TrainOptions

PAPER_EPOCHS = 20
GUIDE_MICRONS = 32
"""About the error of registering serial sections."""
_WARM_UP = 20


class Recipe(Record):
    """A run keeps its recipe, so that it resumes unchanged whatever later presets say."""

    width: int = 64
    blocks: int = 6
    crop_size: int = 512
    batch_size: int = 1
    """Of all processes together."""
    steps: int = 0
    learning_rate: float = 2e-4
    cycle: float = 10
    identity: float = 5
    embedding: float = 10
    guide: float = 0
    guide_pool: int = 1
    inversion: float = 0
    jitter: float = 0
    poses: int = 2
    average: float = 0
    """The decay of the averaged generators."""
    freeze: bool = False
    """Whether the last two thirds are trained with frozen statistics."""
    pool: int = 50
    seed: int = 0

    @property
    def freeze_step(self) -> int | None:
        return self.steps // 3 if self.freeze else None

    def rate(self, step: int, frozen_since: int | None) -> float:
        """Constant, then falling linearly to 0 over the second half. Frozen statistics need half the rate."""
        share = min(2 * (1 - step / self.steps), 1)
        if frozen_since is not None:
            share *= 0.5 * min((step - frozen_since + 1) / _WARM_UP, 1)
        return self.learning_rate * share


_OURS = Recipe(
    crop_size=256,
    batch_size=4,
    steps=40_000,
    # At the paper's 10, the cheapest embedding is one without detail, and frozen statistics let it shrink.
    embedding=1,
    guide=20,
    inversion=0.5,
    jitter=1,
    poses=8,
    average=0.999,
    freeze=True,
)
PRESETS = {
    Preset.DEFAULT: _OURS,
    Preset.PAPER: Recipe(),
    Preset.CYCLEGAN: Recipe(embedding=0),
    Preset.TINY: _OURS.model_copy(
        update={"width": 12, "blocks": 3, "crop_size": 64, "steps": 1200, "learning_rate": 1e-3}
    ),
}


def choose_recipe(options: TrainOptions, mpp: float, crop: int, pixels: int, processes: int) -> Recipe:
    """`pixels` is the tissue to train on, in the larger of the two stains."""
    preset = PRESETS[Preset(options.preset or Preset.DEFAULT)]
    batch = options.batch_size or ceil_div(preset.batch_size, processes) * processes
    # The paper's tiles overlap by a quarter.
    epochs = math.ceil(PAPER_EPOCHS * pixels / (0.75 * crop) ** 2 / batch)
    natural = min(2 ** round(math.log2(GUIDE_MICRONS / mpp)), crop // 4)
    pool = options.guide_pool or max(n for n in range(1, max(natural, 4) + 1) if crop % n == 0)
    if crop % pool:
        raise UsageError(f"--guide-pool {pool} must divide the crops' size, {crop}.")
    given = {name: getattr(options, name) for name in ("width", "blocks", "learning_rate", "seed")}
    changes = given | {
        "crop_size": crop,
        "batch_size": batch,
        "steps": options.steps or preset.steps or epochs,
        "embedding": options.embedding_weight,
        "guide": options.guide_weight,
        "guide_pool": pool,
    }
    return preset.model_copy(update={name: value for name, value in changes.items() if value is not None})
