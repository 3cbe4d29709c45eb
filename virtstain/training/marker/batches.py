"""What each step learns from. It follows from the seed and the step, so resuming changes nothing."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from virtstain.geometry import ceil_div
from virtstain.slides.labels import UNKNOWN
from virtstain.slides.readers.base import Pixels
from virtstain.training.marker.augmentation import add_ink, jitter_colours, jitter_optics, line_a_lumen
from virtstain.training.marker.label_maps import Kind, Targets
from virtstain.training.marker.real_ihc import RealIhc
from virtstain.training.marker.recipe import MarkerRecipe
from virtstain.training.marker.sampling import ANY_TISSUE, LABELLED, Crop, CropSampler

_INKED_SHARE, _LINED_SHARE = 0.1, 0.2
_MARKER_JITTER, _PAINTER_JITTER = 1.15, 0.8
_LININGS = {Kind.POSITIVE: 0.55, Kind.NEGATIVE: 0.45}
_ANY_STRENGTH_SHARE = 0.35
_STRENGTHS = 0.35, 1.6
"""The green density of ordinary tissue, in a pale section and in a dark one."""


class MarkerBatch(NamedTuple):
    """One or two views of each crop. Two have other colours, and lie the same way up."""

    pixels: Tensor
    """uint8 (views, N, H, W, 3)."""
    targets: Tensor
    """uint8 (views, N, H, W), as `Targets`."""
    plain: Tensor
    """When adapting, the last few crops without jitter, for the averaged network to label."""


class PainterBatch(NamedTuple):
    pixels: Tensor
    plain: Tensor
    shares: Tensor
    """(N, H, W, 2): nucleus and protein, by deconvolution of the plain crops."""
    ihc: Tensor
    """(N, H, W, 3): counterstain, chromogen and marker map of real sections. N is 0 in fitting steps."""


@dataclass(frozen=True)
class Batches:
    recipe: MarkerRecipe
    sampler: CropSampler
    ihc: RealIhc | None

    def __call__(self, step: int) -> MarkerBatch | PainterBatch:
        rng = np.random.default_rng((self.recipe.seed, 0, step))
        return self.for_marker(rng, step) if step < self.recipe.marker_steps else self._for_painter(rng, step)

    def for_marker(self, rng: np.random.Generator, step: int) -> MarkerBatch:
        recipe, copies = self.recipe, 2 if self.recipe.is_paired(step) else 1
        count, unlabelled = ceil_div(recipe.batch_size, copies), 0
        if self.sampler.has(Kind.UNLABELLED):
            unlabelled = count // 3 if recipe.is_adapting else count // 6 if recipe.is_paired(step) else 0
        crops = [self._labelled_crop(rng) for _ in range(count - unlabelled)]
        crops += [self.sampler.draw(rng, {Kind.UNLABELLED: 1}, recipe.crop_size) for _ in range(unlabelled)]
        # One seed for each crop's ink, so that both of its views get the same.
        inks = [int(rng.integers(2**32)) if rng.random() < _INKED_SHARE else None for _ in crops]
        views = [_view(crop, ink, rng) for _ in range(copies) for crop, ink in zip(crops, inks, strict=True)]
        pixels, targets = (
            _stacked(list(parts)).unflatten(0, (copies, -1)) for parts in zip(*views, strict=True)
        )
        plain = _stacked([crop.pixels for crop in crops])
        return MarkerBatch(pixels, targets, plain[count - unlabelled if recipe.is_adapting else count :])

    def _labelled_crop(self, rng: np.random.Generator) -> Crop:
        crop = self.sampler.draw(rng, LABELLED, self.recipe.crop_size)
        if not (self.recipe.lines_lumens and rng.random() < _LINED_SHARE):
            return crop
        # Most edges are bare or lined with negative tissue, or any edge would be taken for the marker.
        lining = crop if rng.random() < 0.35 else self.sampler.draw(rng, _LININGS, self.recipe.crop_size)
        pixels, is_lumen, is_lining = line_a_lumen(crop.pixels, lining.pixels, rng)
        targets = np.where(is_lumen, np.uint8(0), np.where(is_lining, lining.targets, crop.targets))
        return Crop(crop.source, pixels, targets)

    def _for_painter(self, rng: np.random.Generator, step: int) -> PainterBatch:
        size, count = self.recipe.painter_crop_size, self.recipe.painter_batch_size
        images, plain, shares = [], [], []
        for _ in range(count):
            crop = self.sampler.draw(rng, ANY_TISSUE, size)
            plain.append(jitter_optics(crop.pixels, rng))
            shares.append(crop.source.staining.separate(plain[-1]))
            images.append(jitter_colours(plain[-1], rng, _PAINTER_JITTER, _any_strength(crop, rng)))
            if rng.random() < 2 * _INKED_SHARE:
                images[-1], cover = add_ink(images[-1], rng)
                shares[-1] *= (1 - 1.5 * cover).clip(0)[..., None]
        ihc = torch.empty(0, size, size, 3)
        if self.ihc is not None and step >= self.recipe.steps - self.recipe.adversarial_steps:
            ihc = _stacked([self.ihc.draw(rng, size) for _ in range(count // 2)])
        return PainterBatch(_stacked(images), _stacked(plain), _stacked(shares), ihc)


def _view(crop: Crop, ink_seed: int | None, rng: np.random.Generator) -> tuple[Pixels, Targets]:
    gain = _any_strength(crop, rng) if rng.random() < _ANY_STRENGTH_SHARE else 1
    pixels, targets = jitter_colours(crop.pixels, rng, _MARKER_JITTER, gain), crop.targets
    if ink_seed is not None:
        pixels, cover = add_ink(pixels, np.random.default_rng(ink_seed))
        # Granules leave a cell what it is, and a blot is no marker.
        hidden = cv2.blur(cover, (9, 9))
        targets = np.where((hidden > 0.3) & (targets > 0), np.uint8(UNKNOWN), targets)
        targets[hidden > 0.6] = 0
    return jitter_optics(pixels, rng), targets


def _any_strength(crop: Crop, rng: np.random.Generator) -> float:
    """A gain that takes a section part of the way to any strength, so that pale tissue is also seen dark."""
    wanted = np.exp(rng.uniform(*np.log(_STRENGTHS)))
    return float((wanted / crop.source.staining.protein) ** rng.random())


def _stacked(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays))
