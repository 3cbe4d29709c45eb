"""From labelled slides or serial sections to a model of the marker family."""

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from virtstain.errors import SlideError, UsageError
from virtstain.files import fingerprint
from virtstain.inference.arrays import ArrayStainer
from virtstain.metrics.markers import Unmixer
from virtstain.modelstore.card import TrainingData
from virtstain.modelstore.model import Model
from virtstain.nets.devices import precision_of
from virtstain.nets.marker.network import MarkerNetwork
from virtstain.nets.marker.painting import GLASS
from virtstain.nets.pixels import to_input
from virtstain.pictures.sheet import draw_sheet
from virtstain.slides.provenance import Chromogen, parse_chromogen
from virtstain.training import health
from virtstain.training.calibration import TOO_LITTLE
from virtstain.training.checkpoints import Check, Checkpoint, Run, stored_recipe
from virtstain.training.dataset import Dataset, paired_sections, split_sections
from virtstain.training.export import Exporter, name_for
from virtstain.training.folder import what_is_asked
from virtstain.training.job import Job
from virtstain.training.listing import Listing
from virtstain.training.loop import Loop
from virtstain.training.marker import held_out
from virtstain.training.marker.batches import Batches
from virtstain.training.marker.held_out import HeldOut
from virtstain.training.marker.input_check import DoubtTrainer
from virtstain.training.marker.label_maps import Kind, Labeller
from virtstain.training.marker.real_ihc import RealIhc
from virtstain.training.marker.recipe import MarkerRecipe, choose_marker_recipe
from virtstain.training.marker.sampling import CropSampler
from virtstain.training.marker.starting import starting_network
from virtstain.training.marker.trainer import MarkerTrainer
from virtstain.training.options import NEW_PAINTER, Scores, TrainOptions
from virtstain.training.recipes import GUIDE_MICRONS

_DOUBT_FIELDS = 48, 3200
"""The fewest and the most. Between them, as many as there were steps."""
_MEASURED_BATCHES = 32


@dataclass
class MarkerJob(Job):
    options: TrainOptions
    init: Model | None
    painter: Model | None
    """The model whose painter it starts from."""

    @cached_property
    def chromogen(self) -> Chromogen:
        if len(self.options.chromogens) > 1:
            raise UsageError(
                "The marker preset learns one marker. Give one --chromogen, or use --preset default."
            )
        if self.options.chromogens or self.init is None:
            return parse_chromogen((*self.options.chromogens, "dab")[0])
        return self.init.card.chromogens[0]

    @property
    def is_adapting(self) -> bool:
        """Whether it goes on with the marker of `init`, and learns no other."""
        return self.init is not None and self.options.target_stain in (None, self.init.card.target_stain)

    def prepare(self, listing: Listing) -> tuple[Dataset, Checkpoint]:
        options, start = self.options, self.init.card if self.init else None
        unmix = Unmixer([self.chromogen])
        mpp = options.mpp or (start.mpp if start else None)
        sources, targets = paired_sections(
            listing, options, mpp, self.folder.inner / "transforms", self.reporter
        )
        smoothing = (options.guide_pool or GUIDE_MICRONS / sources[0].mpp) / 4
        self.maps = Labeller(self.shelf, self.reporter, options.positive, unmix, smoothing)(sources)
        data = split_sections(sources, targets, self.reporter)
        self.sampler = CropSampler(
            [self.maps[section] for section in data.sources], self.shelf, self.reporter
        )
        self._require_both_classes()
        painter = self.painter.card.weights_sha256 if self.painter else NEW_PAINTER
        asked = what_is_asked(
            options,
            data=data.identity,
            init=start and start.weights_sha256,
            target_stain=None if self.is_adapting or start is None else options.target_stain,
            painter=options.painter and painter,
            encoder_weights=options.encoder_weights and _fingerprint(Path(options.encoder_weights)),
        )
        if (checkpoint := self.folder.earlier("train", asked, self.reporter)) is not None:
            return data, checkpoint
        has_ihc = any(not section.held.all() for section in data.targets)
        recipe = choose_marker_recipe(options, has_ihc, bool(listing.labels), self.is_adapting)
        return data, Checkpoint(Run(command="train", asked=asked, recipe=recipe.model_dump()))

    def _require_both_classes(self) -> None:
        """A model that is adapted already knows both, and labels the unlabelled tissue itself."""
        missing = [kind for kind in (Kind.POSITIVE, Kind.NEGATIVE) if not self.sampler.has(kind)]
        can_fill_in = self.is_adapting and self.sampler.has(Kind.UNLABELLED)
        if len(missing) > int(can_fill_in):
            what = " or ".join(kind.name.lower() for kind in missing)
            raise SlideError(
                f"The labels show no {what} tissue outside what is held out. What is not labelled is "
                "unknown, so label tissue with the marker and tissue without it, in several places. Serial "
                "sections need the right --chromogen."
            )

    def _concerns(self, scores: Scores) -> list[str]:
        return health.seen_before(self.init, self.data.sources) + held_out.concerns(scores, self.chromogen)

    def _learn(self, checkpoint: Checkpoint) -> None:
        self.recipe = recipe = stored_recipe(MarkerRecipe, checkpoint, self.folder.checkpoint)
        with torch.random.fork_rng([]):
            torch.manual_seed(recipe.seed)
            network = starting_network(self.init, self.painter, self.options.encoder_weights)
            was_nuclear = (
                self.init is not None
                and self.is_adapting
                and bool(self.init.generator.get_buffer("is_nuclear"))
            )
            network.choose_chromogen(self.chromogen.rgb, self.options.nuclear or was_nuclear)
            dyes = network.dyes.numpy().copy()
            self.trainer = MarkerTrainer(network, recipe, self.ranks.target)
        targets = [section for section in self.data.targets if not section.held.all()]
        ihc = RealIhc(targets, dyes, recipe.painter_crop_size, self.shelf, self.reporter) if targets else None
        self.batches = Batches(recipe, self.sampler, ihc)
        self.held_out = HeldOut(self.data.sources, self.maps, self.shelf)
        self.exporter = Exporter(self._facts(), self.held_out.fields.sources[:4], (GLASS,) * 3)
        self.reporter.say(
            f"Training {self._description()} On {self.ranks.target.device}, in "
            f"{precision_of(self.ranks.target)}. Curves and samples: {self.folder.inner}"
        )
        loop = Loop(
            self.trainer, self.batches, self._check, lambda _: None, self.folder, self.ranks, self.reporter
        )
        loop.run(checkpoint, self.options.check_every)
        self._finish(checkpoint.run.checks[-1].scores)

    def _description(self) -> str:
        recipe, sources = self.recipe, self.data.sources
        labelled = sum(section.scan.entry.labels is not None for section in sources)
        start = self.init.card.name if self.init else "ImageNet's ResNet-18"
        painter = f"{self.painter.card.name}'s painter" if self.painter else "a new painter"
        return (
            f"with the marker preset, starting from {start}, on {len(sources)} source images at "
            f"{sources[0].mpp:g} µm/px ({labelled} with labels, {self.data.pairs} with a serial section): "
            f"{recipe.marker_steps:,} steps of {recipe.batch_size} crops of {recipe.crop_size} px. Then "
            f"{painter} learns for {recipe.steps - recipe.marker_steps:,} steps, with "
            f"{len(self.data.targets)} IHC images."
        )

    def _facts(self) -> dict[str, object]:
        options, start = self.options, self.init.card if self.init else None
        seen = dict.fromkeys((*(start.training_data.slides if start else ()), *self.data.slides_seen))
        description = f"Trained {self._description()} Held out: {self.data.held_out}."
        return {
            "name": name_for(self.folder.out, options.name),
            "source_stain": "H&E",
            "target_stain": options.target_stain or (start.target_stain if start else "IHC"),
            "chromogens": (self.chromogen,),
            "mpp": self.data.sources[0].mpp,
            "cell_px": self.recipe.crop_size,
            "training_data": TrainingData(description=description, slides=tuple(seen)),
            "licence": options.licence or (start.licence if start else "not stated"),
            "caveat": "Research model",
        }

    def _check(self, step: int) -> Check:
        unfinished = [f"A snapshot after step {step:,} of {self.recipe.steps:,}."]
        model = self.exporter.write(self.folder.inner / "latest", self.trainer.averaged, unfinished)
        scores, rows = self.held_out.score(model, self.ranks.target)
        self.folder.write_samples(step, draw_sheet(rows, f"Held-out tissue after step {step:,}"))
        self.reporter.say(f"Step {step:,}: {held_out.summary(scores, self.chromogen)}")
        return Check(step=step, scores=scores)

    def _finish(self, scores: Scores) -> None:
        network = copy.deepcopy(self.trainer.averaged).cpu()
        self._measure_for_int8(network)
        limits = [
            f"Held-out scores ({self.data.held_out}): {held_out.summary(scores, self.chromogen)}.",
            *self._concerns(scores),
            health.GENERAL_LIMIT,
        ]
        latest = self.folder.inner / "latest"
        stainer = ArrayStainer(self.exporter.write(latest, network, limits), self.ranks.target)
        doubt = DoubtTrainer(self.sampler, self.batches.ihc, self.reporter, self.recipe.seed)
        familiarity = doubt.fit(
            network.input_check, stainer, int(np.clip(self.recipe.marker_steps, *_DOUBT_FIELDS))
        )
        if familiarity is None:
            self.reporter.warn(f"{TOO_LITTLE} infer cannot point out unfamiliar tissue for this model.")
        for folder in (latest, self.folder.out):
            self.exporter.write(folder, network, limits, lambda _: familiarity)

    def _measure_for_int8(self, network: MarkerNetwork) -> None:
        """Also rounds the weights to fp16, which halves the file."""
        for parameter in network.parameters():
            parameter.copy_(parameter.half())
        rng = np.random.default_rng((self.recipe.seed, 2))
        count = min(_MEASURED_BATCHES, self.recipe.marker_steps)
        batches = [to_input(self.batches.for_marker(rng, 0).pixels[0]) for _ in range(count)]
        for pyramid in (network.marker, network.painter):
            pyramid.measure_inputs(batches)


def _fingerprint(path: Path) -> str:
    return fingerprint([path]) if path.is_file() else str(path)
