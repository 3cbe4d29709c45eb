"""A run's folder. The model appears at its top when it is finished; all else is under `training`."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from virtstain.errors import ModelError, OutputError
from virtstain.files import WORK_SUFFIX, Workspace, protect, refuse_existing, write_whole, writing
from virtstain.modelstore.card import CARD_FILE, REVERSE_FOLDER, RUN_FOLDER, WEIGHTS_FILE, read_card
from virtstain.modelstore.model import MODEL_FILES
from virtstain.pictures.curves import draw_curves
from virtstain.slides.encoding import picture_bytes
from virtstain.slides.readers.base import Pixels
from virtstain.tables import write_table
from virtstain.training.checkpoints import Checkpoint, Run, load_checkpoint, save_checkpoint
from virtstain.training.options import Reporter, RunOptions, flag

_LABELS = ("name", "source_stain", "target_stain", "licence")
_FREE_TO_CHANGE = (
    *_LABELS,
    "device",
    "precision",
    "overwrite",
    "compile",
    "keep_going",
    "check_every",
    "least_dice",
)
_LOG_ROWS = 2000


def what_is_asked(options: RunOptions, **others: object) -> dict[str, Any]:
    """`others` stand for inputs by their content."""
    asked = {name: value for name, value in asdict(options).items() if name not in _FREE_TO_CHANGE} | others
    # Options that were left out are not stored, so a later release can add more.
    given = {name: v for name, v in asked.items() if not (v is None or v is False or v == ())}
    return to_jsonable_python(given)


class RunFolder:
    def __init__(self, out: Path, options: RunOptions) -> None:
        self.out, self._overwrite = out, options.overwrite
        self._labels = {name: label for name in _LABELS if (label := getattr(options, name, None))}
        self.inner = out / RUN_FOLDER
        self.checkpoint = self.inner / "checkpoint.safetensors"

    @contextmanager
    def locked(self, inputs: Iterable[Path]) -> Iterator[None]:
        protect(self.out, inputs)
        with Workspace(self.out.resolve()):
            with writing(self.out, "Choose another folder."):
                if not self.checkpoint.exists():
                    self._check_contents()
                for leftover in self.inner.glob(f".*{WORK_SUFFIX}"):
                    leftover.unlink()
            yield

    def _check_contents(self) -> None:
        names = {entry.name for entry in self.out.iterdir()} if self.out.exists() else set()
        names = {name for name in names if not name.startswith(".")} - {RUN_FOLDER}
        if names and not (CARD_FILE in names and names <= {*MODEL_FILES, REVERSE_FOLDER}):
            raise OutputError(f"{self.out} holds other files than a model's. Choose a new folder.")
        if names:
            refuse_existing(self.out, self._overwrite)

    def earlier(self, command: str, asked: Mapping[str, Any], reporter: Reporter) -> Checkpoint | None:
        """The checkpoint to go on from. --overwrite gives up only a finished or a different run."""
        if not self.checkpoint.exists():
            return None
        try:
            checkpoint = load_checkpoint(self.checkpoint)
            self._refuse_another(checkpoint.run, command, asked)
        except (ModelError, OutputError) as error:
            if not self._overwrite:
                raise
            kept = self.inner / f"replaced-{secrets.token_hex(4)}.safetensors"
            with writing(kept):
                self.checkpoint.rename(kept)
            reporter.warn(
                f"Starting again. {str(error).rpartition('. ')[0]}. Its checkpoint is now {kept}.",
                passing=True,
            )
            return None
        return None if self._overwrite and self.is_finished(checkpoint) else checkpoint

    def _refuse_another(self, run: Run, command: str, asked: Mapping[str, Any]) -> None:
        changed = sorted(name for name in run.asked.keys() | asked if run.asked.get(name) != asked.get(name))
        if changed or run.command != command:
            differences = ", ".join(_difference(name, run.asked.get(name)) for name in changed)
            raise OutputError(
                f"{self.out} holds a run that was started with "
                f"{differences if run.command == command else f'virtstain {run.command}'}. "
                "Repeat its command "
                "to go on, choose another folder, or pass --overwrite to start again."
            )

    def is_finished(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.step < checkpoint.run.recipe["steps"] or not (self.out / WEIGHTS_FILE).exists():
            return False
        try:
            card, latest = read_card(self.out), read_card(self.inner / "latest")
        except ModelError:
            return False
        labelled = all(getattr(card, name) == label for name, label in self._labels.items())
        return labelled and card.weights_sha256 == latest.weights_sha256

    def forget_samples(self) -> None:
        with writing(self.out):
            for sheet in self.inner.glob("samples/step-*.jpg"):
                sheet.unlink()

    def write_samples(self, step: int, sheet: Pixels) -> None:
        write_whole(self.inner / "samples" / f"step-{step:07d}.jpg", picture_bytes(sheet, "JPEG"))

    def save(self, checkpoint: Checkpoint, terms: Sequence[str]) -> None:
        """The checkpoint, and the logs and curves that follow from it."""
        save_checkpoint(self.checkpoint, checkpoint)
        window = max(checkpoint.run.recipe["steps"] // _LOG_ROWS, min(10, checkpoint.step))
        steps = [min(end, checkpoint.step) for end in range(window, checkpoint.step + window, window)]
        means = [part.mean(0).tolist() for part in checkpoint.losses.split(window)]
        write_table(
            self.inner / "metrics.csv", ("step", *terms), ((s, *m) for s, m in zip(steps, means, strict=True))
        )
        curves = dict(zip(terms, zip(*means, strict=True), strict=True))
        panels = {
            "Weighted losses": {name: (steps, values) for name, values in curves.items() if any(values)}
        }
        if checks := checkpoint.run.checks:
            names = list(checks[-1].scores)
            rows = [(c.step, *map(c.scores.get, names), " ".join(c.faults)) for c in checks]
            write_table(self.inner / "scores.csv", ("step", *names, "faults"), rows)
            for title, chosen in (
                ("Held-out scores", ("correlation", "dice", "auc", "cwssim")),
                ("Fidelity, dB", ("psnr",)),
            ):
                lines = {
                    name: ([c.step for c in checks], [c.scores.get(name) for c in checks])
                    for name in names
                    if any(word in name for word in chosen)
                }
                panels |= {title: lines} if lines else {}  # type: ignore[dict-item]
        write_whole(self.inner / "curves.png", draw_curves(panels, "Step", logarithmic="Weighted losses"))


def _difference(name: str, value: object) -> str:
    if name == "data":
        return "other slides, pixel sizes, transforms or held-out tissue"
    if name in ("init", "model", "painter", "encoder_weights"):
        return f"{'another' if value else 'no'} {flag(name)}"
    return f"no {flag(name)}" if value is None else flag(name) if value is True else f"{flag(name)} {value}"
