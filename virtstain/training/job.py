"""What `train` and `distill` both do around their loop."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from virtstain.modelstore.card import REVERSE_FOLDER
from virtstain.nets.devices import precision_of, within_memory
from virtstain.training.checkpoints import Checkpoint
from virtstain.training.dataset import Dataset
from virtstain.training.folder import RunFolder
from virtstain.training.options import Reporter, Scores, TrainResult
from virtstain.training.ranks import Ranks
from virtstain.training.shelf import Shelf


@dataclass
class Job(ABC):
    folder: RunFolder
    ranks: Ranks
    shelf: Shelf
    reporter: Reporter
    started: float
    has_reverse: ClassVar[bool] = False

    def run(self, data: Dataset, checkpoint: Checkpoint) -> TrainResult:
        self.data, resumed, out = data, checkpoint.step, self.folder.out
        if not (finished := self.ranks.from_leader(lambda: self.folder.is_finished(checkpoint))):
            with within_memory(self.ranks.target, "Lower --batch-size or --crop-size."):
                self._learn(checkpoint)
        scores = self.ranks.from_leader(lambda: checkpoint.run.checks[-1].scores)
        for concern in self._concerns(scores):
            self.reporter.warn(concern)
        return TrainResult(
            status="up-to-date" if finished else "done",
            model=out,
            reverse=out / REVERSE_FOLDER if self.has_reverse else None,
            steps=checkpoint.run.recipe["steps"],
            resumed_steps=resumed,
            held_out=data.held_out,
            scores=scores,
            device=str(self.ranks.target.device),
            precision=precision_of(self.ranks.target),
            seconds=time.perf_counter() - self.started,
            warnings=tuple(self.reporter.warnings),
        )

    @abstractmethod
    def _learn(self, checkpoint: Checkpoint) -> None:
        """Go on from `checkpoint`, and write the model."""

    def _concerns(self, scores: Scores) -> list[str]:
        return []
