"""How much of a virtual slide is marker-positive, in all and in each annotated area."""

from collections.abc import Sequence

import cv2
import numpy as np

from virtstain.cohort.records import Areas
from virtstain.geometry import Box
from virtstain.inference.run import Run
from virtstain.metrics.markers import GRAIN, THRESHOLD, Unmixer, over_whole_cells, tissue_in
from virtstain.registration.resample import resample
from virtstain.registration.warp import Scaling
from virtstain.slides.geojson import Polygon, Region, bounding_box
from virtstain.slides.mask import CELL
from virtstain.slides.slide import open_slide
from virtstain.threads import ahead

_CHUNK, _OVERLAP = 1024, 32
_SUBPIXEL_BITS = 4


def measure_areas(run: Run, regions: Sequence[Region]) -> tuple[Areas, ...]:
    """Of a finished run; the whole slide's first. They are counted in squares of `GRAIN` pixels.

    Tissue is found in the source, since a model may make it as pale as glass.
    """
    card, output, source_glass = run.stainer.model.card, run.output.path, run.glass
    unmix, glass = Unmixer(card.chromogens) if card.chromogens else None, card.glass_rgb
    given_mask = run.given_mask
    with open_slide(output) as slide:
        assert slide.provenance is not None
        assert slide.provenance.source is not None
        view, origin = slide.scaled(GRAIN), slide.provenance.source
        step = origin.downsample * view.downsample
        source = run.slide.scaled(step)
        shapes = [
            [[(ring - (origin.x, origin.y)) / step for ring in polygon] for polygon in r.polygons]
            for r in regions
        ]
        boxes = list(map(bounding_box, shapes))

        def count(chunk: Box) -> np.ndarray:
            """(whole and regions, tissue and chromogens), in pixels."""
            counts, wide = (
                np.zeros((1 + len(regions), 1 + len(card.chromogens))),
                chunk.grow(_OVERLAP).clip(view.bounds),
            )
            pixels = resample(source, Scaling(origin.x, origin.y, step), wide)
            tissue = tissue_in(np.minimum.reduce(cv2.split(pixels)), source_glass)[chunk.within(wide)]
            if given_mask is not None:
                rows, columns = (
                    ((np.arange(s.start, s.stop) * GRAIN + start) // CELL).clip(max=cells - 1)
                    for s, start, cells in zip(
                        chunk.slices, (run.area.y, run.area.x), given_mask.grid.shape, strict=True
                    )
                )
                tissue &= given_mask.grid[np.ix_(rows, columns)] > 0
            if not tissue.any():
                return counts
            layers = tissue[..., None]
            if unmix is not None:
                amounts = unmix(view.read(wide), glass[1], grain=1)
                if card.architecture.family == "marker":
                    amounts = over_whole_cells(amounts)  # as in its marker map
                layers = np.dstack((tissue, layers & (amounts[chunk.within(wide)] > THRESHOLD)))
            counts[0] = [np.count_nonzero(layers[..., n]) for n in range(layers.shape[2])]
            for number, (polygons, box) in enumerate(zip(shapes, boxes, strict=True), 1):
                if (part := box.clip(chunk)).area:
                    counts[number] = np.tensordot(_coverage(polygons, part), layers[part.within(chunk)], 2)
            return counts

        with ahead(count, view.bounds.split(_CHUNK)) as chunks:
            areas = np.asarray(sum(chunks)) * (view.mpp / 1000) ** 2
    labels = [("", ""), *((region.name, region.kind) for region in regions)]
    markers = [chromogen.name for chromogen in card.chromogens]
    return tuple(
        Areas(
            region=name, kind=kind, tissue_mm2=tissue, positive_mm2=dict(zip(markers, positive, strict=True))
        )
        for (name, kind), (tissue, *positive) in zip(labels, areas.tolist(), strict=True)
    )


def _coverage(polygons: Sequence[Polygon], box: Box) -> np.ndarray:
    """1 inside, and a half on the outline, which filling alone would count whole."""
    halves, corner = np.zeros(box.shape, np.uint8), (box.x + 0.5, box.y + 0.5)
    for polygon in polygons:
        rings = [((ring - corner) * 2**_SUBPIXEL_BITS).round().astype(np.int32) for ring in polygon]
        cv2.fillPoly(halves, rings, (2,), shift=_SUBPIXEL_BITS)
        cv2.polylines(halves, rings, True, (1,), shift=_SUBPIXEL_BITS)
    return halves / 2
