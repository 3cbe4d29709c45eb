"""From any model to a small, fast student of it."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from virtstain.errors import ModelError, TrainingError, UsageError
from virtstain.files import Paths, StrPath
from virtstain.inference.arrays import ArrayStainer
from virtstain.metrics.markers import GRAIN
from virtstain.modelstore.card import CARD_FILE, TrainingData
from virtstain.modelstore.model import Model, as_model
from virtstain.pictures.sheet import draw_sheet
from virtstain.training.calibration import calibrating
from virtstain.training.checkpoints import Check, Checkpoint, Run, stored_recipe
from virtstain.training.crops import Cutter, find_places
from virtstain.training.dataset import Dataset, one_stain
from virtstain.training.export import Exporter, name_for
from virtstain.training.fidelity import LEAST_PSNR, fidelity, in_words, shows
from virtstain.training.fields import Fields, held_out_fields
from virtstain.training.folder import RunFolder, what_is_asked
from virtstain.training.health import shown
from virtstain.training.job import Job
from virtstain.training.listing import list_slides, with_holdout
from virtstain.training.loop import Loop
from virtstain.training.options import DistillOptions, OnEvent, Reporter, Scores, TrainResult
from virtstain.training.pupil import Lessons, Pupil, ask_teacher
from virtstain.training.ranks import joined
from virtstain.training.shelf import Shelf

_FIELDS = 96
_OTHER_SLIDES = (
    "It finds the slides of its distillation familiar. Its teacher may never have seen their like."
)


def distill(
    model: Model | StrPath | None,
    slides: Paths,
    out: StrPath,
    options: DistillOptions | None = None,
    *,
    progress: OnEvent | None = None,
) -> TrainResult:
    """Teach a student to copy `model` on source `slides`. One that lost the marker is not saved.

    The same call goes on where an interrupted one stopped.
    """
    started, options, reporter = time.perf_counter(), options or DistillOptions(), Reporter(progress)
    teacher = as_model(model)
    if teacher.card.architecture.family == "marker":
        raise ModelError(
            f"{teacher.card.name} is of the marker family, and is about as fast as a student would be. "
            "Use it as it is, or give --model a ResNet generator."
        )
    entries, folder = with_holdout(list_slides(slides), options.holdout), RunFolder(Path(out), options)
    inputs = {teacher.folder / CARD_FILE, *(entry.folder or entry.path for entry in entries)}
    with joined(options.device, options.precision) as ranks:
        if ranks.count > 1:
            raise UsageError("distill runs in one process. Start it without torchrun.")
        with folder.locked(inputs), Shelf() as shelf:
            data = one_stain(entries, options.slide_mpp, teacher.card.mpp, reporter)
            job = _Job(folder, ranks, shelf, reporter, started, options, teacher)
            return job.run(data, job.prepare(data))


@dataclass
class _Job(Job):
    options: DistillOptions
    teacher: Model

    def prepare(self, data: Dataset) -> Checkpoint:
        asked = what_is_asked(self.options, data=data.identity, model=self.teacher.card.weights_sha256)
        return self.folder.earlier("distill", asked, self.reporter) or Checkpoint(
            Run(command="distill", asked=asked, recipe=self._lessons(data).model_dump())
        )

    def _lessons(self, data: Dataset) -> Lessons:
        given = {name: getattr(self.options, name, None) for name in Lessons.model_fields}
        lessons = Lessons(**{name: value for name, value in given.items() if value is not None})
        size = find_places([data.sources], None, max(lessons.field_size, lessons.crop_size))[0].size
        if size < (self.options.crop_size or 0):
            raise UsageError(
                f"--crop-size {lessons.crop_size} does not fit these images. Use at most {size}."
            )
        return lessons.model_copy(update={"field_size": size, "crop_size": min(lessons.crop_size, size)})

    def _learn(self, checkpoint: Checkpoint) -> None:
        lessons = stored_recipe(Lessons, checkpoint, self.folder.checkpoint)
        target, places = self.ranks.target, find_places([self.data.sources], lessons.field_size, 0)[0]
        cutter = Cutter(places, self.shelf, self.reporter)
        self.fields = Fields(held_out_fields(self.data.sources, _FIELDS), self.shelf)
        self.exporter = Exporter(self._facts(lessons), self.fields.sources[:4], cutter.glass())
        self.answers = self.fields.stain(self.teacher, target)
        bank = ask_teacher(ArrayStainer(self.teacher, target), cutter, lessons, self.reporter)
        self.pupil = pupil = Pupil(lessons, bank, self.teacher.card.chromogens, target)
        loop = Loop(pupil, pupil.places, self._check, lambda _: None, self.folder, self.ranks, self.reporter)
        loop.run(checkpoint, self.options.check_every)
        scores, card = checkpoint.run.checks[-1].scores, self.teacher.card
        limits = [
            f"It is a student of {card.name}, and differs from it. "
            f"On held-out tissue ({self.data.held_out}): "
            f"{in_words(scores, card)}. On tissue unlike that, it may differ more.",
            *self._verdict(scores, bank.numpy()[:_FIELDS]),
            *(f"The teacher: {limit}"[:2000] for limit in card.limits),
        ]
        measure = calibrating(self.data.sources, self.shelf, target, self.reporter, self.teacher)
        if card.familiarity is None:
            limits.append(_OTHER_SLIDES)
        self.exporter.write(self.folder.out, pupil.student, limits, measure)

    def _facts(self, lessons: Lessons) -> dict[str, object]:
        card = self.teacher.card
        description = (
            f"Distilled from {card.name} on {len(self.data.sources)} images: {lessons.steps:,} steps of "
            f"{lessons.batch_size} crops of {lessons.crop_size} px. The teacher: "
            f"{card.training_data.description}"
        )
        seen = dict.fromkeys((*card.training_data.slides, *self.data.slides_seen))
        return dict(card) | {
            "name": name_for(self.folder.out, self.options.name),
            "training_data": TrainingData(description=description[:2000], slides=tuple(seen)),
        }

    def _snapshot(self) -> Model:
        limits = ["A snapshot of a distillation. Its fidelity is not assured."]
        return self.exporter.write(self.folder.inner / "latest", self.pupil.student, limits)

    def _check(self, step: int) -> Check:
        outputs = self.fields.stain(self._snapshot(), self.ranks.target)
        rows = {"Source": self.fields.sources, "Teacher": self.answers, "Student": outputs}
        self.folder.write_samples(step, draw_sheet(rows, f"Held-out tissue after step {step:,}"))
        scores = fidelity(self.answers, outputs, self.fields.tissue, self.teacher.card)
        self.reporter.say(f"Step {step:,}: against the teacher, {in_words(scores, self.teacher.card)}")
        return Check(step=step, scores=scores)

    def _fidelity_on(self, bank: np.ndarray) -> Scores:
        stain = ArrayStainer(self._snapshot(), self.ranks.target)
        whole = [np.ones((bank.shape[1] // GRAIN,) * 2, bool)] * len(bank)
        sources, answers = (list(np.ascontiguousarray(part)) for part in np.split(bank, 2, axis=3))
        return fidelity(answers, list(map(stain, sources)), whole, self.teacher.card)

    def _verdict(self, held_out: Scores, bank: np.ndarray) -> list[str]:
        """Refuses a student that lost a marker. Returns what could not be checked."""
        card, faults, notes = self.teacher.card, [], []
        on_bank: Scores = {}
        if (held_out["psnr_db"] or 0) < LEAST_PSNR and self.options.least_dice:
            faults.append(f"it is only {held_out['psnr_db']:.1f} dB from its teacher")
        for name in (chromogen.name for chromogen in card.chromogens):
            scores = held_out
            if not shows(scores, name):
                # A negative held-out region must not pass a student that stains nothing.
                scores = on_bank = on_bank or self._fidelity_on(bank)
                where = "was checked only on training tissue" if shows(scores, name) else "is unchecked"
                notes.append(f"The held-out tissue shows almost no {name}, so the student's {name} {where}.")
            if shows(scores, name) and (scores[f"{name}_dice"] or 0) < self.options.least_dice:
                faults.append(
                    f"it lost the {name} marker (Dice {shown(scores[f'{name}_dice'])} with its teacher, "
                    f"under --least-dice {self.options.least_dice:g})"
                )
        if faults:
            raise TrainingError(
                f"The student is not saved: {', and '.join(faults)}. "
                f"See {self.folder.inner / 'samples'}. Try "
                "more --steps, a lower --learning-rate, or more slides that show the marker."
            )
        for note in notes:
            self.reporter.warn(note)
        return notes
