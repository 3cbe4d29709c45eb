"""Teaching a trained model to doubt its input, from its own tissue and from spoiled copies of it."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from virtstain.inference.arrays import ArrayStainer
from virtstain.inference.probes import SQUARE
from virtstain.metrics.familiarity import FOLDS, LEAST_SQUARES, Features, fit_cloud
from virtstain.modelstore.familiarity import Familiarity
from virtstain.nets.architecture import COLOUR_FEATURES, INPUT_FAULTS, InputFault
from virtstain.slides.readers.base import Pixels
from virtstain.slides.tissue import USUAL_GLASS
from virtstain.threads import ahead
from virtstain.training.marker.augmentation import (
    from_density,
    jitter_colours,
    jitter_optics,
    smooth_noise,
    to_density,
)
from virtstain.training.marker.real_ihc import RealIhc
from virtstain.training.marker.sampling import ANY_TISSUE, Crop, CropSampler
from virtstain.training.options import Reporter

_CONTEXT = 32
_SIDE = 2 * SQUARE + 2 * _CONTEXT
_ORDER: tuple[InputFault | None, ...] = (
    None,
    "other-stain",
    None,
    "wrong-scale",
    None,
    "other-stain",
    None,
    "blurred",
)
_COLOUR_WEIGHT = 4
"""Against the embedding, which has many more features and has learnt to ignore colour."""
_JITTER = 0.7
_BLUE, _BROWN, _GREY = (0.70, 0.58, 0.26), (0.31, 0.56, 0.78), (0.58, 0.58, 0.58)
_RED, _GREEN, _YELLOW = (0.12, 0.78, 0.55), (0.80, 0.30, 0.50), (0.08, 0.25, 0.95)
_OTHER_STAINS = (
    # The optical densities of nuclei, of all other tissue, and of a part of it.
    (_BLUE, _BLUE, _BLUE),  # negative IHC, and toluidine blue
    (_BLUE, _BLUE, _BROWN),  # IHC with DAB
    (_BLUE, _BLUE, _BROWN),
    (_BLUE, _BLUE, _RED),  # IHC with a red chromogen
    (_BROWN, _BLUE, _BLUE),  # nuclear IHC
    (_GREY, (0.85, 0.50, 0.15), _RED),  # Masson's trichrome
    (_GREY, _GREEN, _RED),  # Gomori's trichrome
    (_GREY, _GREY, _BROWN),  # silver
    (_GREY, _GREEN, _GREY),  # Grocott
    (_GREY, _YELLOW, _RED),  # van Gieson
)


@dataclass(frozen=True)
class DoubtTrainer:
    sampler: CropSampler
    ihc: RealIhc | None
    reporter: Reporter
    seed: int

    def fit(self, classifier: nn.Sequential, stainer: ArrayStainer, fields: int) -> Familiarity | None:
        """Train the model's `input_check`, and return its familiarity. None if there is too little tissue."""
        features, classes, groups = [], list[int](), list[str]()
        with ahead(self._example, range(fields)) as examples:
            for number, (pixels, fault, group) in enumerate(examples, 1):
                glass = max(float(np.quantile(pixels[::4, ::4, 1], 0.99)), USUAL_GLASS - 20)
                features.append(stainer.features(pixels, _CONTEXT, glass))
                classes += [(None, *INPUT_FAULTS).index(fault)] * len(features[-1])
                groups += [group] * len(features[-1])
                self.reporter.advance("Learning what to doubt", number, fields)
        found, is_ordinary = np.concatenate(features), np.array(classes) == 0
        if is_ordinary.sum() < LEAST_SQUARES:
            return None
        _fit_classifier(classifier, found, classes, self.seed)
        names, folds = np.unique(np.array(groups)[is_ordinary], return_inverse=True)
        folds = folds % FOLDS if len(names) >= FOLDS else np.arange(len(folds)) * FOLDS // len(folds)
        return Familiarity.of(fit_cloud(found[is_ordinary], folds), len(folds))

    def _example(self, number: int) -> tuple[Pixels, InputFault | None, str]:
        rng, fault = np.random.default_rng((self.seed, 1, number)), _ORDER[number % len(_ORDER)]
        if fault == "other-stain" and self.ihc is not None and rng.random() < 0.2:
            return jitter_colours(self.ihc.pixels(rng, _SIDE)[1], rng, 0.3), fault, ""
        zoom = rng.uniform(3, 5) ** rng.choice((-1, 1)) if fault == "wrong-scale" else None
        crop = self.sampler.draw(rng, ANY_TISSUE, _SIDE, zoom)
        if fault == "other-stain":
            pixels = jitter_colours(_restained(crop, rng), rng, 0.25)
        else:
            pixels = jitter_colours(crop.pixels, rng, _JITTER)
        if fault == "blurred":
            pixels = np.asarray(cv2.GaussianBlur(pixels, (0, 0), np.exp(rng.uniform(np.log(2.2), np.log(8)))))
        elif zoom is not None and zoom > 1:
            # A scan at a finer scale is sharper than an enlargement.
            soft, sharpness = cv2.GaussianBlur(pixels, (0, 0), 2), rng.uniform(1, 3)
            pixels = np.asarray(cv2.addWeighted(pixels, sharpness, soft, 1 - sharpness, 0))
        scan = crop.source.section.scan
        return jitter_optics(pixels, rng), fault, scan.entry.collection or scan.group


def _restained(crop: Crop, rng: np.random.Generator) -> Pixels:
    """The same tissue in the colours of IHC or of a special stain."""
    staining = crop.source.staining
    nucleus = staining.separate(crop.pixels)[..., :1]
    protein = ((to_density(crop.pixels) - staining.glass)[..., 1:2] / staining.protein).clip(0, 2) * (
        1 - nucleus
    )
    part = (3 * smooth_noise(crop.pixels.shape[:2], rng.uniform(8, 80), rng) + rng.uniform(-2, 2)).clip(0, 1)[
        ..., None
    ]
    nuclei, tissue, stained = np.array(_OTHER_STAINS[rng.integers(len(_OTHER_STAINS))], np.float32)
    density = nucleus * nuclei * rng.uniform(0.5, 1.8) + 0.04
    density += protein * (1 - part) * tissue * np.exp(rng.uniform(np.log(0.12), np.log(0.9)))
    density += protein * part * stained * np.exp(rng.uniform(np.log(0.3), np.log(1.6)))
    return from_density(density.astype(np.float32))


def _fit_classifier(classifier: nn.Sequential, features: Features, classes: list[int], seed: int) -> None:
    x, wanted = torch.from_numpy(features), torch.tensor(classes)
    mean, whitening = x.mean(0), torch.diag(1 / x.std(0).clamp(min=0.02))
    # Red, green and blue mostly vary together. Hue is in their small differences, which noise would drown.
    variances, axes = torch.linalg.eigh(x[:, -COLOUR_FEATURES:].T.cov())
    whitening[-COLOUR_FEATURES:, -COLOUR_FEATURES:] = _COLOUR_WEIGHT * axes / variances.clamp(min=1e-5).sqrt()
    x = (x - mean) @ whitening
    first, last = (layer for layer in classifier.requires_grad_(True) if isinstance(layer, nn.Linear))
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(seed)
        first.reset_parameters()
        last.reset_parameters()
        optimiser = torch.optim.AdamW(classifier.parameters(), 3e-3, weight_decay=0.3)
        for _ in range(1500):
            chosen = torch.randint(len(x), (256,))
            # Noise keeps it from leaning on any one feature.
            noisy = x[chosen] + 0.3 * torch.randn(256, x.shape[1])
            F.cross_entropy(classifier(noisy), wanted[chosen]).backward()
            optimiser.step()
            optimiser.zero_grad()
    classifier.requires_grad_(False)
    first.weight.copy_(first.weight @ whitening.T)
    first.bias.sub_(first.weight @ mean)
