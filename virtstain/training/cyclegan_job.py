"""From slides of two stains to a pair of ResNet generators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from virtstain.inference.transfer import Transfer
from virtstain.metrics.markers import Unmixer
from virtstain.modelstore.card import REVERSE_FOLDER, TrainingData
from virtstain.modelstore.model import Model
from virtstain.nets.devices import precision_of
from virtstain.nets.generator import Generator
from virtstain.nets.pixels import to_input
from virtstain.pictures.sheet import draw_sheet
from virtstain.slides.provenance import Chromogen, parse_chromogen
from virtstain.training import health
from virtstain.training.batches import Batches
from virtstain.training.calibration import calibrating
from virtstain.training.checkpoints import Check, Checkpoint, Run, stored_recipe
from virtstain.training.crops import Cutter, find_places
from virtstain.training.cyclegan import CycleGan, compiles_well
from virtstain.training.dataset import Dataset, two_stains
from virtstain.training.export import Exporter, name_for
from virtstain.training.fields import Fields, held_out_fields
from virtstain.training.folder import what_is_asked
from virtstain.training.job import Job
from virtstain.training.listing import Listing
from virtstain.training.loop import Loop
from virtstain.training.options import Preset, Scores, TrainOptions
from virtstain.training.recipes import PRESETS, Recipe, choose_recipe
from virtstain.training.validation import score

_STATISTICS_BATCHES, _STATISTICS_PIXELS = 8, 1 << 20


@dataclass
class CycleGanJob(Job):
    options: TrainOptions
    given: list[Model]
    has_reverse = True

    @cached_property
    def chromogens(self) -> tuple[Chromogen, ...]:
        inherited = self.given[0].card.chromogens if self.given else ()
        chromogens = tuple(map(parse_chromogen, self.options.chromogens)) or inherited
        return chromogens or (parse_chromogen("dab"),)

    def prepare(self, listing: Listing) -> tuple[Dataset, Checkpoint]:
        """On the leader."""
        options, start = self.options, self.given[0].card if self.given else None
        Unmixer(self.chromogens)
        mpp = options.mpp or (start.mpp if start else None)
        data = two_stains(listing, options, mpp, self.folder.inner / "transforms", self.reporter)
        asked = what_is_asked(options, data=data.identity, init=start and start.weights_sha256)
        if (checkpoint := self.folder.earlier("train", asked, self.reporter)) is not None:
            return data, checkpoint
        usual = PRESETS[Preset(options.preset or Preset.DEFAULT)].crop_size
        places = find_places((data.sources, data.targets), options.crop_size, usual)
        if start is not None:
            options = replace(options, width=start.architecture.width, blocks=start.architecture.blocks)
        pixels = max(side.tissue_pixels for side in places)
        recipe = choose_recipe(options, data.sources[0].mpp, places[0].size, pixels, self.ranks.count)
        if not any(section.partner for section in places[0].used):
            recipe = recipe.model_copy(update={"guide": 0})
        return data, Checkpoint(Run(command="train", asked=asked, recipe=recipe.model_dump()))

    def _concerns(self, scores: Scores) -> list[str]:
        leaks = health.seen_before(self.given[0] if self.given else None, self.data.sources)
        return health.concerns(scores, self.chromogens) + leaks

    def _learn(self, checkpoint: Checkpoint) -> None:
        self.recipe = stored_recipe(Recipe, checkpoint, self.folder.checkpoint)
        recipe, ranks, device = self.recipe, self.ranks, self.ranks.target.device
        sides = find_places((self.data.sources, self.data.targets), recipe.crop_size, recipe.crop_size)
        self.cutters = (
            Cutter(sides[0], self.shelf, self.reporter),
            Cutter(sides[1], self.shelf, self.reporter),
        )
        batches = Batches(self.cutters, recipe, ranks.share(recipe.batch_size), Transfer(device))
        ranks.from_leader(self._announce)
        generators = [model.generator for model in self.given if isinstance(model.generator, Generator)]
        compiled = compiles_well(device) if self.options.compile is None else self.options.compile
        self.gan = CycleGan(recipe, ranks, self._statistics_sample, generators, compiled)
        loop = Loop(self.gan, batches, self._check, self._watch, self.folder, ranks, self.reporter)
        loop.run(checkpoint, self.options.check_every)
        ranks.from_leader(lambda: self._finish(checkpoint.run.checks[-1]))

    def _announce(self) -> None:
        """Whatever could fail at a check or at the end is tried now."""
        recipe, data = self.recipe, self.data
        most = 24 if self.ranks.target.device.type == "cpu" else 96
        self.fields = Fields(held_out_fields(data.sources, most), self.shelf)
        self.exporters = self._exporter(0), self._exporter(1)
        self.reporter.say(
            f"Training {self._description()} On {self.ranks.count} x {self.ranks.target.device}, in "
            f"{precision_of(self.ranks.target)}. Curves and samples: {self.folder.inner}"
        )
        for cutter, sections in zip(self.cutters, (data.sources, data.targets), strict=True):
            used = set(cutter.places.used)
            if unused := [s.scan.entry.path for s in sections if s not in used and not s.held.all()]:
                self.reporter.warn(
                    f"{len(unused)} images have no {recipe.crop_size} px crop of tissue, and are not used: "
                    + ", ".join(map(str, unused[:5]))
                )
        if not self.fields.real:
            self.reporter.warn(health.UNCHECKED)
        elif not recipe.guide:
            self.reporter.say("The pairs score this run but do not guide it. --guide-weight 20 would.")

    def _description(self) -> str:
        recipe, data = self.recipe, self.data
        guided = f"guided by {data.pairs} pair{'s' * (data.pairs > 1)}" if recipe.guide else "unpaired"
        start = f", starting from {self.given[0].card.name}" if self.given else ""
        return (
            f"with the {self.options.preset} preset{start}, {guided}, on {len(data.sources)} source and "
            f"{len(data.targets)} target images at {data.sources[0].mpp:g} µm/px: {recipe.steps:,} steps of "
            f"{recipe.batch_size} crops of {recipe.crop_size} px."
        )

    def _exporter(self, side: int) -> Exporter:
        options, start = self.options, self.given[0].card if self.given else None
        stains = (
            options.source_stain or (start.source_stain if start else "H&E"),
            options.target_stain or (start.target_stain if start else "IHC"),
        )
        seen = dict.fromkeys((*(start.training_data.slides if start else ()), *self.data.slides_seen))
        description = f"Trained {self._description()} Held out: {self.data.held_out}."
        facts = {
            "name": name_for(self.folder.out, options.name) + "-reverse" * side,
            "source_stain": stains[side],
            "target_stain": stains[1 - side],
            "chromogens": () if side else self.chromogens,
            "mpp": self.data.sources[0].mpp,
            "cell_px": self.recipe.crop_size,
            "training_data": TrainingData(description=description, slides=tuple(seen)),
            "licence": options.licence or (start.licence if start else "not stated"),
            "caveat": "Research model" if self.fields.real and not side else "Placement unchecked",
        }
        rng, cutter = np.random.default_rng(0), self.cutters[side]
        return Exporter(facts, [cutter.cut(rng, 0)[0] for _ in range(4)], cutter.glass())

    def _statistics_sample(self, side: int) -> Iterator[Tensor]:
        rng = np.random.default_rng((self.recipe.seed, 2, side))
        count = min(max(_STATISTICS_PIXELS // self.recipe.crop_size**2, 4), 32)
        for _ in range(_STATISTICS_BATCHES):
            crops = np.stack([self.cutters[side].cut(rng)[0] for _ in range(count)])
            yield to_input(torch.from_numpy(crops).to(self.ranks.target.device))

    def _check(self, step: int) -> Check:
        unfinished = [f"A snapshot after step {step:,} of {self.recipe.steps:,}."]
        model = self.exporters[0].write(self.folder.inner / "latest", self.gan.averaged[0], unfinished)
        outputs = self.fields.stain(model, self.ranks.target)
        rows = {"Source": self.fields.sources, "Virtual": outputs, "Real": self.fields.real}
        self.folder.write_samples(step, draw_sheet(rows, f"Held-out tissue after step {step:,}"))
        scores = score(self.fields, outputs, self.chromogens, self.exporters[1].glass)
        self.reporter.say(f"Step {step:,}: {health.summary(scores, self.chromogens)}")
        return Check(step=step, scores=scores, faults=health.faults(scores))

    def _watch(self, checks: Sequence[Check]) -> None:
        if not self.options.keep_going:
            health.stop_if_lost(checks, self.recipe.steps)
        if health.SETTLED <= checks[-1].step < self.recipe.steps:
            for fault in checks[-1].faults:
                self.reporter.warn(health.FAULTS[fault], passing=True)

    def _finish(self, last: Check) -> None:
        scored = f"Held-out scores ({self.data.held_out}): {health.summary(last.scores, self.chromogens)}."
        limits = [scored, *self._concerns(last.scores), health.GENERAL_LIMIT]
        reverse = ["It was trained beside the forward model, and was not scored.", health.GENERAL_LIMIT]
        there, back = (
            calibrating(side, self.shelf, self.ranks.target, self.reporter)
            for side in (self.data.sources, self.data.targets)
        )
        self.exporters[1].write(self.folder.out / REVERSE_FOLDER, self.gan.averaged[1], reverse, back)
        self.exporters[0].write(self.folder.out, self.gan.averaged[0], limits, there)
