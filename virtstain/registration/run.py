"""Registering two slides, and everything that is made from the transform."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from virtstain.errors import UsageError
from virtstain.files import StrPath, check_output, protect, write_whole
from virtstain.registration.align import align
from virtstain.registration.annotations import read_annotations
from virtstain.registration.overlay import overlay_picture
from virtstain.registration.storage import load_transform, save_transform
from virtstain.registration.transform import Transform
from virtstain.registration.warped import write_warped
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.geojson import is_geojson
from virtstain.slides.slide import open_among
from virtstain.slides.writers.formats import Compression
from virtstain.slides.writers.output import Output


@dataclass(frozen=True, kw_only=True)
class RegisterOptions:
    """Each field is the `register` option of the same name."""

    slide_mpp: float | None = None
    fixed_mpp: float | None = None
    moving_mpp: float | None = None
    transform: StrPath | None = None
    """Use this stored transform, and do not register."""
    warped: StrPath | None = None
    compression: Compression | None = None
    points: StrPath | None = None
    points_out: StrPath | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if (self.points is None) != (self.points_out is None):
            raise UsageError("--points and --points-out go together. Give both.")
        if (
            self.points
            and self.points_out
            and is_geojson(Path(self.points)) != is_geojson(Path(self.points_out))
        ):
            raise UsageError("--points and --points-out must both be CSV, or both GeoJSON.")


@dataclass(frozen=True)
class RegisterResult:
    transform: Transform
    written: dict[str, Path]
    """Those of `out`, `overlay`, `points_out` and `warped` that were asked for."""
    warnings: tuple[str, ...]


def register(
    fixed: StrPath,
    moving: StrPath,
    out: StrPath | None = None,
    options: RegisterOptions | None = None,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> RegisterResult:
    """Align `moving` with `fixed`. `out` gets the transform, and an overlay picture goes beside it.

    `progress` is given the warped slide's pixels done, and their total.
    """
    options = options or RegisterOptions()
    named = {
        "out": out,
        "overlay": out and f"{out}.overlay.png",
        "points_out": options.points_out,
        "warped": options.warped,
    }
    paths = {name: Path(path) for name, path in named.items() if path is not None}
    if out is not None and paths["out"].suffix.lower() != ".json":
        raise UsageError(f"{out}: a transform is written as .json. For a slide, use --warped.")
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise UsageError("--out, --points-out and --warped must be different files.")
    with (
        open_among(fixed, options.fixed_mpp, options.slide_mpp) as still,
        open_among(moving, options.moving_mpp, options.slide_mpp) as moved,
    ):
        inputs = [*still.parts, *moved.parts, *(Path(p) for p in (options.points, options.transform) if p)]
        warped = (
            Output(paths["warped"], options.compression, options.overwrite, inputs)
            if options.warped
            else None
        )
        for name, path in paths.items():
            protect(path, inputs)
            if name != "overlay":
                check_output(path, options.overwrite)
        annotations = read_annotations(Path(options.points), moved) if options.points else None
        transform = (
            load_transform(options.transform).for_slides(still, moved)
            if options.transform
            else align(still, moved)
        )

        warnings = transform.warnings()
        # The long part comes first: until it is whole, no other output stands in the way of running again.
        if warped is not None:
            write_warped(warped, transform, moved, progress)
        if out is not None:
            write_whole(paths["overlay"], picture_bytes(overlay_picture(transform, still, moved), "PNG"))
            save_transform(paths["out"], transform)
        if annotations is not None:
            warnings += annotations.write(paths["points_out"], transform.to_fixed)
    return RegisterResult(transform, paths, tuple(warnings))
