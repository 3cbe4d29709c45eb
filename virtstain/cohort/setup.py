"""Everything about a cohort that can be checked before any work."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from virtstain.cohort.members import Member, find_members, with_companions
from virtstain.cohort.options import CohortOptions
from virtstain.cohort.records import Records
from virtstain.cohort.station import Order
from virtstain.errors import SlideError, UsageError
from virtstain.files import Paths, StrPath, as_paths
from virtstain.geometry import Box
from virtstain.inference.inputs import require_marker_branch
from virtstain.inference.options import InferOptions
from virtstain.modelstore.model import Model, as_model
from virtstain.nets.devices import device_names
from virtstain.slides.slide import check_mpp, open_slide
from virtstain.slides.writers.formats import Format, compression_for, format_of, has_image_suffix, output_for
from virtstain.tables import name_key


@dataclass(frozen=True)
class Setup:
    everyone: list[Member]
    members: list[Member]
    """This shard's."""
    model: Model
    order: Order
    devices: list[str]
    """Empty if the workers of a scheduler choose."""
    warnings: list[str]


def set_up(
    slides: Paths,
    out: StrPath,
    options: InferOptions,
    cohort: CohortOptions,
    model: Model | StrPath | None,
    may_be_file: bool = False,
) -> Setup:
    folder = Path(out).absolute()
    only = None
    if has_image_suffix(folder) and may_be_file:
        only = output_for(folder, folder, options.format)
        folder, options = folder.parent, replace(options, format=format_of(only))
    elif has_image_suffix(folder) or folder.is_file():
        raise UsageError(
            f"--out {out} is a file's name, but a cohort needs a folder. --format picks the format."
        )
    compression_for(Format(options.format or Format.OME_TIFF), options.compression)
    check_mpp(options.slide_mpp, "--slide-mpp")
    check_mpp(cohort.fallback_mpp, "--fallback-mpp")
    members, warnings = find_members(as_paths(slides))
    if only is not None and len(members) > 1:
        raise UsageError(f"--out {out} is a file's name, but several slides need a folder.")
    if options.region is not None and len(members) > 1:
        raise UsageError("--region is for one slide. For several, give --mask a folder of GeoJSON files.")
    mask = None if isinstance(options.mask, bool) else options.mask
    for field, given in (("mask", mask), ("annotations", cohort.annotations)):
        members, more = with_companions(members, field, Path(given).absolute() if given else None)
        warnings += more
    if cohort.scheduler and ("," in (options.device or "") or (options.device or "").lower() == "all"):
        raise UsageError("With --scheduler, each worker has one device. Leave --device out.")
    devices = [] if cohort.scheduler else device_names(options.device)
    region = options.region if isinstance(options.region, Box | None) else Path(options.region).absolute()
    device = devices[0] if devices else options.device
    maps = None if options.marker_map is None else Path(options.marker_map).absolute()
    if maps is not None and has_image_suffix(maps) and len(members) > 1:
        raise UsageError(
            f"--marker-map {options.marker_map} is a file's name, but several slides need a folder."
        )
    if maps is not None and maps.resolve() == folder.resolve():
        raise UsageError("--marker-map and --out are the same folder. Give the maps one of their own.")
    order = Order(
        folder,
        replace(options, mask=bool(options.mask), region=region, device=device, marker_map=maps),
        cohort.fallback_mpp,
        only,
    )
    _refuse_overlaps(members, order)
    loaded = as_model(model)
    if maps is not None:
        require_marker_branch(loaded.card)
    return Setup(members, [m for m in members if cohort.is_in_shard(m.key)], loaded, order, devices, warnings)


def _refuse_overlaps(members: list[Member], order: Order) -> None:
    """No output may take the place of any slide's input, or of another slide's output from an earlier run."""
    inputs = {
        name_key(str(path.resolve())) for member in members for path in (member.path, member.mask) if path
    }
    records = Records(order.out)
    for member in members:
        output, earlier = order.output(member), records.read(member.name)
        for option, path in (("--out", output), ("--marker-map", order.marker_map(member))):
            if path is not None and name_key(str(path.resolve())) in inputs:
                raise UsageError(
                    f"The output of {member.path} would replace the input {path}. Choose another {option}."
                )
        if (
            earlier
            and earlier.source != str(member.path)
            and output.exists()
            and Path(earlier.source).exists()
        ):
            with suppress(SlideError), open_slide(member.path) as slide:
                if earlier.fingerprint not in ("", slide.fingerprint):
                    raise UsageError(
                        f"{member.path} would get the output of {earlier.source}, {output}. "
                        "Rename it, choose another --out, or delete that output."
                    )
