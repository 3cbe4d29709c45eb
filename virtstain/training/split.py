"""Choosing what is held out: by patient, else by slide, else by region."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from virtstain.files import digest
from virtstain.training.pairing import carry_over
from virtstain.training.sections import Section

SHARE, _MOST_TISSUE = 0.2, 0.35


def hold_out(sources: Sequence[Section], targets: Sequence[Section] = ()) -> str:
    """Mark the held-out squares of every section, unless the user did. Says what they are, namelessly."""
    # Only pairs and labels can show whether the marker is right.
    candidates = [section for section in sources if section.is_supervised] or list(sources)
    candidates = [section for section in candidates if section.tissue.any()] or candidates
    candidates.sort(key=lambda section: section.scan.entry.path)
    amounts = Counter[str]()
    for section in candidates:
        amounts[section.scan.group] += int(section.tissue.sum())
    first, chosen = candidates[0].scan, set[str]()
    if marked := [section for section in sources if section.held.any()]:
        # Names say nothing here: CycleGAN's folders often number their tiles from 1 each.
        chosen = {s.scan.group for s in marked if s.scan.entry.patient is not None and s.held.all()}
        what = f"the marked tissue in {len(marked)} of {len(sources)} images"
    elif len(amounts) > 1:
        chosen = _some_groups(amounts)
        what = f"{len(chosen)} of {len(amounts)} {'slides' if first.entry.patient is None else 'patients'}"
        what += ", going by the tiles' names" * (first.entry.patient is None and first.is_tile)
    elif first.is_tile and len(candidates) > 1:
        what = f"{_hold_last_tiles(candidates)} of {len(candidates)} tiles, which may adjoin training tiles"
    else:
        _hold_end(max(candidates, key=lambda section: int(section.tissue.sum())))
        what = "a region of a training slide"
    named = [s for s in targets if s.partner is None and s.scan.group in chosen]
    # Unpaired tiles of unknown origin may all share one name.
    named = named if len(named) < len(targets) or first.entry.patient is not None else []
    for section in (*(s for s in sources if s.scan.group in chosen), *named):
        section.held[:] = True
    for target in targets:
        if target.partner is not None:
            target.held |= carry_over(target.partner.held, target, grow=True)
    return what


def _some_groups(amounts: Counter[str]) -> set[str]:
    """A fifth of them, in an order that their names fix, passing over any that would take too much tissue."""
    chosen, room = set[str](), _MOST_TISSUE * amounts.total()
    for group in sorted(amounts, key=lambda group: digest(Path(group).name)):
        if amounts[group] <= room and len(chosen) < max(round(SHARE * len(amounts)), 1):
            chosen.add(group)
            room -= amounts[group]
    return chosen or {min(amounts, key=amounts.__getitem__)}


def _hold_last_tiles(tiles: Sequence[Section]) -> int:
    """Of each folder, by name."""
    folders: dict[Path, list[Section]] = {}
    for tile in tiles:
        folders.setdefault(tile.scan.entry.path.parent, []).append(tile)
    last = [tile for own in folders.values() for tile in own[len(own) - round(SHARE * len(own)) :]]
    for tile in last or tiles[-1:]:
        tile.held[:] = True
    return max(len(last), 1)


def _hold_end(section: Section) -> None:
    """The last of the tissue, along the axis on which it spreads most."""
    tissue = section.tissue & section.trusted
    places = np.argwhere(tissue if tissue.any() else section.tissue)
    if len(places):
        axis = int(places.std(0).argmax())
        section.held.swapaxes(0, axis)[int(np.quantile(places[:, axis], 1 - SHARE)) :] = True
