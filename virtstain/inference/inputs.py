"""Turning a run's slide, region and mask into what the engine works on."""

from pathlib import Path

from virtstain.errors import SlideError, UsageError
from virtstain.files import StrPath, protect, refuse_existing
from virtstain.geometry import Box
from virtstain.inference.options import InferOptions
from virtstain.modelstore.card import Card, find_model, read_card
from virtstain.slides.geojson import bounding_box, is_geojson, read_polygons
from virtstain.slides.mask import TissueMask
from virtstain.slides.mask_files import read_mask, write_mask
from virtstain.slides.slide import Slide, open_slide
from virtstain.slides.tissue import find_tissue
from virtstain.slides.view import View


def view_to_stain(slide: Slide, mpp: float) -> View:
    if not slide.is_colour:
        raise SlideError(f"{slide.path} is a greyscale image. virtstain needs an 8-bit RGB brightfield scan.")
    return slide.at(mpp)


def area_to_stain(slide: Slide, view: View, region: Box | StrPath | None) -> Box:
    """The view's pixels that cover `region`, which is clipped to the slide."""
    if region is None:
        return view.bounds
    if not isinstance(region, Box):
        if not is_geojson(Path(region)):
            raise UsageError(
                f"--region {region} is neither X,Y,WIDTH,HEIGHT in whole pixels nor a .geojson file."
            )
        region = bounding_box(read_polygons(Path(region), slide.scanned))
    area = view.covering(region.clip(slide.bounds)).clip(view.bounds)
    if not region.clip(slide.bounds).area or not area.area:
        raise UsageError(
            f"--region {region} lies outside {slide.path}, which is {slide.width} x {slide.height} px. "
            "Give X,Y,WIDTH,HEIGHT in level-0 pixels."
        )
    return area


def mask_to_stain(slide: Slide, view: View, area: Box, mask: StrPath | bool) -> TissueMask | None:
    if isinstance(mask, bool):
        return find_tissue(slide, view, area) if mask else None
    return read_mask(Path(mask), view)


def require_marker_branch(card: Card) -> None:
    if card.architecture.family != "marker":
        raise UsageError(
            f"--marker-map needs a model of the marker family, such as he-panck. {card.name} draws the "
            "image directly, and has no probability to give."
        )


def files_named(options: InferOptions) -> list[Path]:
    return [
        Path(value) for value in (options.region, options.mask) if not isinstance(value, Box | bool | None)
    ]


def save_mask(
    slide: StrPath,
    out: StrPath,
    *,
    model: StrPath | None = None,
    slide_mpp: float | None = None,
    overwrite: bool = False,
) -> TissueMask:
    """Write the mask that `infer` would find as a PNG, which can be edited and passed back."""
    path = Path(out)
    if path.suffix.lower() != ".png":
        raise UsageError(f"{path}: a mask is written as .png.")
    with open_slide(slide, slide_mpp) as source:
        protect(path, source.parts)
        refuse_existing(path, overwrite)
        mask = find_tissue(source, view_to_stain(source, read_card(find_model(model)).mpp))
    write_mask(path, mask)
    return mask
