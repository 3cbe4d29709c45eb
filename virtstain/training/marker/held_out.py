"""Scoring a marker model on the held-out tissue, from its pixels, as `eval` would."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

import numpy as np

from virtstain.metrics.markers import GRAIN, Unmixer, over_whole_cells, pooled
from virtstain.metrics.segmentation import LabelCounts, stained_tissue
from virtstain.modelstore.model import Model
from virtstain.nets.kernels import Target
from virtstain.nets.marker.painting import GLASS
from virtstain.slides.labels import UNKNOWN
from virtstain.slides.provenance import Chromogen
from virtstain.slides.readers.base import Pixels
from virtstain.training import health
from virtstain.training.fields import Fields, held_out_fields
from virtstain.training.marker.label_maps import SURE, LabelMap, Targets
from virtstain.training.options import Scores
from virtstain.training.sections import Section
from virtstain.training.shelf import Shelf
from virtstain.training.validation import finite, score

_FIELDS, _FIELD_SIZE = 160, 128
_UNKNOWN_COLOUR = 120, 150, 200
_UNCHECKED = (
    "The held-out tissue lacks positive or negative labels, so the marker's placement is unchecked. Label "
    "both in more places."
)


class HeldOut:
    """Fixed fields of held-out tissue, with their labels."""

    def __init__(self, sections: Sequence[Section], maps: Mapping[Section, LabelMap], shelf: Shelf) -> None:
        self._places = held_out_fields([s for s in sections if s.is_supervised], _FIELDS, _FIELD_SIZE)
        self._targets = [maps[place.section].read(place.box) for place in self._places]
        self.fields = Fields(self._places, shelf)

    def score(self, model: Model, target: Target) -> tuple[Scores, dict[str, Sequence[Pixels]]]:
        """Also the rows of a sheet of samples."""
        fields, chromogens = self.fields, model.card.chromogens
        outputs = fields.stain(model, target)
        counts = reduce(add, (self._count(n, output, chromogens) for n, output in enumerate(outputs)))
        scores = finite(counts.scores() | {"everything_dice": counts.marking_everything().scores()["dice"]})
        if fields.real and (partner := self._places[0].section.partner) is not None:
            glass = int(partner.glass)
            scores |= score(fields, outputs, chromogens, (glass, glass, glass))
        return scores, {
            "Source": fields.sources,
            "Virtual": outputs,
            "Real": fields.real,
            "Labels: white is the marker, and blue is unknown": list(map(_drawn, self._targets)),
        }

    def _count(self, number: int, output: Pixels, chromogens: Sequence[Chromogen]) -> LabelCounts:
        targets = self._targets[number][GRAIN // 2 :: GRAIN, GRAIN // 2 :: GRAIN]
        tissue = stained_tissue(
            pooled(self.fields.sources[number], GRAIN), self._places[number].section.glass
        )
        amounts = over_whole_cells(Unmixer(chromogens)(output, GLASS))[..., 0]
        scored = tissue & (targets != UNKNOWN)
        return LabelCounts.of(amounts[scored], targets[scored] > SURE // 2)


def summary(scores: Scores, chromogen: Chromogen) -> str:
    dice, everything, auc = (health.shown(scores[name]) for name in ("dice", "everything_dice", "auc"))
    text = f"Dice {dice} (marking everything {everything}), AUC {auc}"
    return f"{text}, {health.summary(scores, [chromogen])}" if "cwssim" in scores else text


def concerns(scores: Scores, chromogen: Chromogen) -> list[str]:
    if "cwssim" in scores:
        return health.placement_concerns(scores, [chromogen])
    if scores["dice"] is None:
        return [_UNCHECKED]
    if scores["dice"] <= (scores["everything_dice"] or 0):
        return ["On held-out tissue, the marker is placed no better than by marking everything."]
    return []


def _drawn(targets: Targets) -> Pixels:
    return np.where((targets == UNKNOWN)[..., None], _UNKNOWN_COLOUR, targets[..., None]).astype(np.uint8)
