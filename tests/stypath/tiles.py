"""Small generated datasets and networks."""

import csv
from functools import cache

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.helpers import tissue
from virtstain.nets.densenet import DenseNet

_sheet = cache(lambda: tissue(512, 512))
TINTS = {"pale": 0.5, "dark": 2.0}


def tile(number, width=24, height=20, gamma=1.0):
    """Another piece of tissue, in another tint, for each number."""
    chance = np.random.default_rng(number)
    x, y = chance.integers(512 - max(width, height), size=2)
    return (
        255 * (_sheet()[y : y + height, x : x + width] / 255) ** (gamma * chance.uniform(0.8, 1.2, 3))
    ).astype(np.uint8)


def put(path, pixels, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode or "RGB").save(path, **options)
    return path


def write_images(folder, names):
    for number, name in enumerate(names):
        put(folder / name, tile(number))
    return folder


def write_cohort(folder, patients=6, each=4):
    """Two classes that differ in darkness. Every patient has both."""
    lines = ["path,label,patient"]
    for number in range(patients * each):
        label = list(TINTS)[number % 2]
        put(folder / label / f"{number}.png", tile(number, 32, 32, TINTS[label]))
        lines.append(f"{label}/{number}.png,{label},P{number // each}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


def write_densenet(path):
    torch.manual_seed(0)
    save_file(DenseNet(5, 0, (1, 1), 4).state_dict(), path)
    return path


def rows_of(path):
    with path.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def stop_at(stage, amount):
    """A progress function that presses Ctrl-C."""

    def progress(doing, done, total):
        if doing == stage and done >= amount * total:
            raise KeyboardInterrupt

    return progress
