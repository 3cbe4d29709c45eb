"""The output folder of a long run: made beside its place, resumed after a stop, and published whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from virtstain.errors import OutputError
from virtstain.files import WORK_SUFFIX, StrPath, Workspace, digest, files_under, protect, writing
from virtstain.nets.devices import precision_of
from virtstain.stypath.backbone import HUB, Backbone, Notify, load_backbone
from virtstain.stypath.options import ITERATIONS, PAPER_ITERATIONS, DatasetOptions
from virtstain.stypath.records import RUN_FILE, RunRecord, Setting, Weights, read_record, write_record
from virtstain.stypath.samples import Dataset
from virtstain.stypath.stylist import Stylist

REPORT = "report.html"
"""Added to a folder after it is published."""
_OPTIMISER = "preconditioned L-BFGS"
"""A record that names none was made by plain L-BFGS."""


@contextmanager
def open_job(out: StrPath, dataset: Dataset, options: DatasetOptions, notify: Notify) -> Iterator["Job"]:
    """Holds the lock on `out`. Whatever can be refused without reading an image is refused here."""
    folder = Path(out).resolve()
    protect(folder, dataset.inputs)
    with Workspace(folder) as workspace, writing(folder):
        yield Job(workspace, options, notify)


class Job:
    def __init__(self, workspace: Workspace, options: DatasetOptions, notify: Notify) -> None:
        self._workspace, self._options = workspace, options
        self.out, self.folder = workspace.output, workspace.folder / "output"
        """`folder` is where the files are: the unfinished work, or `out` once that is up to date."""
        self.scratch = workspace.folder
        self._finished, self._unfinished = self._published(), _record_in(self.folder)
        earlier = None if options.overwrite else self._finished
        self.backbone = self._backbone(self._unfinished or earlier, notify)
        self.stylist = Stylist(self.backbone, options)
        self.is_done = False

    def begin(
        self, kind: Literal["augment", "eval"], dataset: Dataset, own: dict[str, Setting], plan: object
    ) -> None:
        """Take up earlier work of the same dataset, settings and `plan`, which is what the seed decided.

        Other work is replaced only on request.
        """
        options = self._options
        settings: dict[str, Setting] = {
            "alpha": options.alpha,
            "iterations": options.iterations,
            "optimiser": _OPTIMISER,
            "style_size": options.style_size,
            "precision": precision_of(self.stylist.target),
            "seed": options.seed,
            **own,
        }
        if self._finished and not options.overwrite and "optimiser" not in self._finished.settings:
            # Nothing is added to a finished folder, so plain L-BFGS's answers the same request.
            del settings["optimiser"]
            if (options.iterations, self._finished.settings.get("iterations")) == (
                ITERATIONS,
                PAPER_ITERATIONS,
            ):
                settings["iterations"] = PAPER_ITERATIONS
        images = [(s.name, s.label, s.group, s.split, s.extras, s.digest) for s in dataset.samples]
        self.record = RunRecord(
            kind=kind,
            job=digest(kind, settings, self.backbone.sha256, images, plan),
            backbone=Weights(name=self.backbone.name, sha256=self.backbone.sha256),
            settings=settings,
        )
        if self._finished and not options.overwrite:
            self._require_same(self._finished, f"{self.out} already exists")
            if lost := [name for name in self._finished.files if not (self.out / name).exists()]:
                raise OutputError(f"{self.out} has lost {lost[0]}. Pass --overwrite to make it again.")
            self.folder, self.record, self.is_done = self.out, self._finished, True
            return
        if self._unfinished and not options.overwrite:
            self._require_same(self._unfinished, f"{self.scratch} holds unfinished work")
        if not self._unfinished or self._unfinished.job != self.record.job:
            shutil.rmtree(self.folder, ignore_errors=True)
        write_record(self.folder / RUN_FILE, self.record)

    def publish(self) -> None:
        for leftover in list(self.folder.rglob(f".*{WORK_SUFFIX}")):
            leftover.unlink()
        self.record = self.record.model_copy(update={"files": sorted({*_names(self.folder)} - {RUN_FILE})})
        write_record(self.folder / RUN_FILE, self.record)
        self._published()  # the user may have put files there meanwhile
        self._workspace.publish(self.folder)
        self.folder = self.out

    def _published(self) -> RunRecord | None:
        """The record of what is at `out`. A folder with the user's own files is never replaced."""
        if not os.path.lexists(self.out):
            return None
        record = _record_in(self.out)
        if record and not self._options.overwrite:
            return record
        ours = {RUN_FILE, REPORT, *record.files} if record else set()
        if others := [name for name in _names(self.out) if name not in ours]:
            what = f"holds {others[0]}, which is not from StyPath" if self.out.is_dir() else "is a file"
            raise OutputError(f"{self.out} {what}, and is never replaced. Choose another --out.")
        return record

    def _backbone(self, earlier: RunRecord | None, notify: Notify) -> Backbone:
        if self._options.backbone is not None or earlier is None:
            return load_backbone(self._options.backbone, notify)
        if earlier.backbone.name not in HUB and self._options.overwrite:
            return load_backbone(None, notify)
        if earlier.backbone.name not in HUB:
            raise OutputError(
                f"{self.out} was begun with the backbone {earlier.backbone.name}. Name it with --backbone."
            )
        return load_backbone(earlier.backbone.name)

    def _require_same(self, earlier: RunRecord, what: str) -> None:
        if earlier.job == self.record.job:
            return
        changes = [
            f"{key.replace('_', '-')} {value}"
            for key, value in earlier.settings.items()
            if self.record.settings.get(key) != value
        ]
        changes += [f"the backbone {earlier.backbone.name}"] * (earlier.backbone != self.record.backbone)
        changes += ["an earlier optimiser"] * ("optimiser" in self.record.settings.keys() - earlier.settings)
        made = f"with {', '.join(changes)}" if changes else "from other images or labels"
        made = made if earlier.kind == self.record.kind else f"by stypath-{earlier.kind}"
        raise OutputError(f"{what}, made {made}. Choose another --out, or pass --overwrite to replace it.")


def _record_in(folder: Path) -> RunRecord | None:
    return read_record(RunRecord, folder / RUN_FILE, OutputError) if (folder / RUN_FILE).is_file() else None


def _names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in files_under([folder])]
