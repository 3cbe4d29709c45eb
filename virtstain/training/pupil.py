"""A student in training, and the teacher's answers that it learns from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.inference.arrays import ArrayStainer
from virtstain.metrics.markers import GRAIN, Unmixer
from virtstain.nets.architecture import STRIDE, Architecture
from virtstain.nets.colours import jitter_stains
from virtstain.nets.kernels import Target
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.nets.student import Student
from virtstain.nets.trainable import trainable
from virtstain.slides.provenance import Chromogen, Record
from virtstain.threads import ahead
from virtstain.training.crops import Cutter, turned
from virtstain.training.muon import Muon
from virtstain.training.options import Reporter
from virtstain.training.state import State, load_state, state_of

_REUSE, _BANK_BYTES = 16, 2 << 30
_BORDER = 8
"""Pixels at a crop's edge, where the teacher saw more than the student does, are not scored."""
_WARM_UP = 30


class Lessons(Record):
    """A distillation's recipe."""

    width: int = 64
    blocks: int = 4
    field_size: int = 512
    crop_size: int = 128
    batch_size: int = 8
    steps: int = 6000
    learning_rate: float = 1.5e-3
    marker: float = 1
    """The weight of the error in the chromogens' amounts, beside that in the pixels."""
    seed: int = 0

    @property
    def fields(self) -> int:
        """The teacher costs eight times a student's step, pixel for pixel, so each answer serves many."""
        wanted = self.steps * self.batch_size * self.crop_size**2 // _REUSE
        return max(min(wanted, _BANK_BYTES // 6) // self.field_size**2, 4)


def ask_teacher(teacher: ArrayStainer, cutter: Cutter, lessons: Lessons, reporter: Reporter) -> Tensor:
    """(fields, side, side, 6): turned fields, every other one jittered in colour, and the teacher's RGB."""

    def field(number: int) -> np.ndarray:
        rng = np.random.default_rng((lessons.seed, 0, number))
        pixels = torch.from_numpy(turned(cutter.cut(rng)[0], int(rng.integers(8))).copy())[None]
        if number % 2:
            generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
            pixels = to_pixels(jitter_stains(to_input(pixels), generator))
        return pixels[0].contiguous().numpy()

    bank = np.empty((lessons.fields, lessons.field_size, lessons.field_size, 6), np.uint8)
    with ahead(field, range(len(bank))) as fields:
        for number, pixels in enumerate(fields):
            bank[number, ..., :3], bank[number, ..., 3:] = pixels, teacher(pixels)
            reporter.advance("Running the teacher", number + 1, len(bank))
    return torch.from_numpy(bank)


class Pupil:
    terms = ("pixels", "marker")

    def __init__(
        self, lessons: Lessons, bank: Tensor, chromogens: Sequence[Chromogen], target: Target
    ) -> None:
        self._lessons, self._bank = lessons, bank.to(target.device)
        matrix = Unmixer(chromogens).matrix if chromogens else np.zeros((3, 1), np.float32)
        self._unmixing = torch.from_numpy(matrix).to(target.device)
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(lessons.seed)
            self.student = Student(
                Architecture(family="student", norm="none", width=lessons.width, blocks=lessons.blocks)
            )
            for name, weight in self.student.named_parameters():
                weight.mul_(0.1 if ".second." in name else 1)  # each block starts near the identity
        self.student.to(target.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Without a loss scale, fp16 gradients underflow. The network is small enough for fp32.
        self._twin = trainable(self.student, torch.float32 if target.dtype == torch.float16 else target.dtype)
        self._optimiser = Muon(self.student.parameters())

    def places(self, step: int) -> list[list[int]]:
        """Each crop's field, top and left."""
        lessons = self._lessons
        room = (lessons.field_size - lessons.crop_size) // STRIDE + 1
        rng = np.random.default_rng((lessons.seed, 1, step))
        return (
            rng.integers((len(self._bank), room, room), size=(lessons.batch_size, 3)) * (1, STRIDE, STRIDE)
        ).tolist()

    def step(self, step: int, batch: list[list[int]]) -> Tensor:
        lessons, side = self._lessons, self._lessons.crop_size
        crops = to_input(torch.stack([self._bank[n, y : y + side, x : x + side] for n, y, x in batch]))
        ours, theirs = (
            x[..., _BORDER:-_BORDER, _BORDER:-_BORDER] for x in (self._twin(crops[:, :3]), crops[:, 3:])
        )
        errors = ours - theirs, lessons.marker * (self._amounts(ours) - self._amounts(theirs))
        terms = torch.stack([(error.square().mean() + 1e-12).sqrt() for error in errors])
        terms.sum().backward()
        share = min((step + 1) / _WARM_UP, 1, (1 - step / lessons.steps) / 0.7)
        self._optimiser.descend(lessons.learning_rate * share)
        self._optimiser.zero_grad()
        return terms.detach()

    def _amounts(self, x: Tensor) -> Tensor:
        """As `Unmixer` measures them."""
        density = F.avg_pool2d(-torch.log10((x + 1.06) / 2.06), GRAIN)
        return density.permute(0, 2, 3, 1) @ self._unmixing

    def state(self) -> State:
        return state_of(self.student, self._optimiser)

    def restore(self, state: State, step: int) -> None:
        load_state(self.student, self._optimiser, state)
