"""Very small training runs."""

import signal
from dataclasses import replace

import safetensors.torch
import torch

import virtstain

SMALL = virtstain.TrainOptions(
    width=4, blocks=1, crop_size=32, steps=20, batch_size=4, device="cpu", precision="fp32", name="m"
)
GENTLE = {"learning_rate": 1e-7, "aligned": True}
"""At this rate, adversarial training does not amplify rounding."""
FLAGS = ("--width", 4, "--blocks", 1, "--crop-size", 32, "--device", "cpu")


def train(pairs, out, progress=None, **options):
    return virtstain.train(pairs=pairs, out=out, options=replace(SMALL, **options), progress=progress)


def interrupt_after(step, number=signal.SIGINT):
    def listen(event):
        if event.doing == "Training" and event.done == step - 1:
            signal.raise_signal(number)

    return listen


def state(out):
    return safetensors.torch.load_file(out / "training/checkpoint.safetensors")


def assert_identical(a, b):
    first, second = state(a), state(b)
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
    for name in ("weights.safetensors", "model.json", "training/metrics.csv", "training/scores.csv"):
        assert (a / name).read_bytes() == (b / name).read_bytes()
