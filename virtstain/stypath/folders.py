"""A dataset of class folders, or a flat folder, with or without split folders."""

from collections.abc import Iterable
from pathlib import Path

from virtstain.errors import SlideError
from virtstain.slides.finding import visible_files
from virtstain.slides.writers.formats import has_image_suffix
from virtstain.splits import TRAIN, split_folders, splits_of
from virtstain.stypath.samples import Dataset, Sample, Skipped
from virtstain.tables import name_key


def images_in(paths: Iterable[Path]) -> list[Path]:
    """The files that are named, and the images inside the folders, each once."""
    found = (filter(has_image_suffix, visible_files(path)) if path.is_dir() else [path] for path in paths)
    return list(dict.fromkeys(file for files in found for file in files))


def read_folders(root: Path) -> Dataset:
    """An image's class is the first folder above it that is no split, and that not all images share."""
    names = {path: path.relative_to(root).as_posix() for path in visible_files(root)}
    paths = [path for path in names if has_image_suffix(path)]
    skipped = [Skipped(name, "is not an image") for path, name in names.items() if not has_image_suffix(path)]
    above = [names[path].split("/")[:-1] for path in paths]
    named = split_folders(above)
    splits, folders = splits_of(above), [[f for f in own if f not in named] for own in above]
    training = [own for own, split in zip(folders, splits, strict=True) if split == TRAIN]
    filed = [own for own in training if own]
    if 0 < len(filed) < len(training) - len(filed):
        raise SlideError(
            f"{root} has {len(training) - len(filed)} loose images and {len(filed)} in folders such as "
            f"{filed[0][0]}, so its classes are unclear. Move one kind away, or list them in labels.csv."
        )
    depth = 0
    while filed and all(len(own) > depth + 1 and own[depth] == filed[0][depth] for own in filed):
        depth += 1
    samples, spellings = [], dict[str, str]()
    for path, split, own in zip(paths, splits, folders, strict=True):
        if filed and not own and split == TRAIN:
            skipped.append(Skipped(names[path], "is in no class folder"))
        else:
            label = own[depth] if filed and len(own) > depth else ""
            samples.append(Sample(path, names[path], spellings.setdefault(name_key(label), label), "", split))
    return Dataset(root, samples, skipped)
