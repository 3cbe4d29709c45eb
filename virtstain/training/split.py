"""Choosing what is held out: by patient, else by slide, else by region."""

from collections.abc import Sequence

import numpy as np

from virtstain.files import digest
from virtstain.training.pairing import carry_over
from virtstain.training.sections import Section

SHARE = 0.2


def hold_out(sources: Sequence[Section], targets: Sequence[Section] = ()) -> str:
    """Mark the held-out squares of every section, unless the user did. Says what they are, namelessly."""
    # Only pairs can show whether the marker is right.
    candidates = [section for section in sources if section.partner is not None] or list(sources)
    candidates = [section for section in candidates if section.tissue.any()] or candidates
    groups = sorted({section.group for section in candidates}, key=digest)
    unit = "patient" if candidates[0].scan.entry.patient is not None else "slide"
    if marked := [section for section in sources if section.held.any()]:
        # Names say nothing here: CycleGAN's folders often number their tiles from 1 each.
        chosen = {s.group for s in marked if s.scan.entry.patient is not None and s.held.all()}
        what = f"the marked tissue in {len(marked)} of {len(sources)} images"
    elif len(groups) > 1:
        chosen = set(groups[: max(round(SHARE * len(groups)), 1)])
        what = f"{len(chosen)} of {len(groups)} {unit}s"
    elif candidates[0].scan.is_tile and len(candidates) > 1:
        chosen, count = set(), max(round(SHARE * len(candidates)), 1)
        for tile in candidates[-count:]:
            tile.held[:] = True
        what = f"the last {count} of {len(candidates)} tiles by name, which may adjoin training tiles"
    else:
        chosen = set()
        _hold_end(max(candidates, key=lambda section: int(section.tissue.sum())))
        what = "a region of a training slide"
    named = [s for s in targets if s.partner is None and s.group in chosen]
    # Unpaired tiles of unknown origin may all share one name.
    named = named if len(named) < len(targets) or unit == "patient" else []
    for section in (*(s for s in sources if s.group in chosen), *named):
        section.held[:] = True
    for target in targets:
        if target.partner is not None:
            target.held |= carry_over(target.partner.held, target, grow=True)
    return what


def _hold_end(section: Section) -> None:
    """The last of the tissue, along the axis on which it spreads most."""
    tissue = section.tissue & section.trusted
    places = np.argwhere(tissue if tissue.any() else section.tissue)
    if len(places):
        axis = int(places.std(0).argmax())
        section.held.swapaxes(0, axis)[int(np.quantile(places[:, axis], 1 - SHARE)) :] = True
