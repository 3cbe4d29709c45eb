"""What the `marker` preset trains, and how."""

from typing import Literal

from virtstain.slides.provenance import Record
from virtstain.training.options import NEW_PAINTER, TrainOptions

_STEPS, _ADAPTING_STEPS, _NEW_PAINTER_STEPS = 3000, 600, 3000
_WARM_UP = 50


class MarkerRecipe(Record):
    """A run keeps its recipe, so that it resumes unchanged whatever later presets say."""

    family: Literal["marker"] = "marker"
    marker_steps: int
    fitting_steps: int
    """Those in which a new painter only learns to copy colour deconvolution."""
    steps: int
    """All: the marker branch's, then the painter's fitting steps, then its adversarial ones."""
    batch_size: int = 12
    crop_size: int = 160
    consistency: float = 1
    positive_weight: float = 1
    """In the loss. On other laboratories' slides, a model would otherwise miss more than it falsely marks."""
    learning_rate: float = 6e-4
    """The encoder's. The layers above it learn four times as fast."""
    is_adapting: bool = False
    """Whether it starts from a model of the same marker. Its batch norms then keep their statistics, and it
    labels a quarter of the crops itself, on unlabelled tissue, so that it does not forget."""
    lines_lumens: bool = True
    """Whether some crops get a lumen with a thin lining. Serial sections are too coarse for it."""
    painter_crop_size: int = 128
    painter_batch_size: int = 8
    embedding: float = 1
    seed: int = 0

    def is_paired(self, step: int) -> bool:
        """Whether each crop is seen twice, for the consistency loss. Early on, that hinders learning."""
        return self.consistency > 0 and step >= 0.6 * self.marker_steps

    @property
    def adversarial_steps(self) -> int:
        return self.steps - self.marker_steps - self.fitting_steps


def rate_share(step: int, steps: int) -> float:
    """Of the highest learning rate: a short rise, a level third, and a linear fall to 0."""
    return min((step + 1) / min(_WARM_UP, steps), 1, 1.5 * (1 - step / steps))


def choose_marker_recipe(
    options: TrainOptions, has_ihc: bool, has_labels: bool, is_adapting: bool
) -> MarkerRecipe:
    is_new = options.painter == NEW_PAINTER
    marker_steps = options.steps or (_ADAPTING_STEPS if is_adapting else _STEPS)
    painter_steps = options.painter_steps
    if painter_steps is None:
        painter_steps = _NEW_PAINTER_STEPS if is_new else marker_steps // 8 if has_ihc else 0
    adversarial_steps = 0 if not has_ihc else painter_steps // 4 if is_new else painter_steps
    given = {
        "batch_size": options.batch_size,
        "crop_size": options.crop_size,
        "learning_rate": options.learning_rate or (1e-4 if is_adapting else None),
        "embedding": options.embedding_weight,
    }
    return MarkerRecipe(
        marker_steps=marker_steps,
        fitting_steps=painter_steps - adversarial_steps,
        steps=marker_steps + painter_steps,
        is_adapting=is_adapting,
        positive_weight=1.6 if has_labels else 1,
        lines_lumens=has_labels,
        seed=options.seed,
        **{name: value for name, value in given.items() if value is not None},  # type: ignore[arg-type]
    )
