"""One of torchrun's processes: it is interrupted, resumes, and leaves its own state to be compared."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import distributed

from tests.training.runs import GENTLE, interrupt_after, train
from virtstain.training.cyclegan import CycleGan

pairs, folder = map(Path, sys.argv[1:])
step = CycleGan.step


def step_and_tell(gan, number, batch):
    terms = step(gan, number, batch)
    if number == 19:
        torch.save(gan.state(), folder / f"rank-{os.environ['RANK']}.pt")
    return terms


CycleGan.step = step_and_tell
distributed.init_process_group("gloo")
with suppress(KeyboardInterrupt):
    train(pairs, folder / "m", interrupt_after(5), **GENTLE)
assert train(pairs, folder / "m", **GENTLE).resumed_steps == 5
distributed.destroy_process_group()
