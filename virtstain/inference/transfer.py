"""Moving 8-bit pixels to and from the device without making it wait."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from virtstain.errors import DeviceError
from virtstain.nets.pixels import to_pixels
from virtstain.slides.readers.base import Pixels

_BAND_PIXELS = 1 << 16


@dataclass(frozen=True)
class Arriving:
    """A window's result, perhaps still on its way."""

    pixels: Tensor
    checksum: Tensor
    arrived: torch.cuda.Event | None
    embedding: Tensor | None = None

    def wait(self) -> Pixels:
        if self.arrived is not None:
            self.arrived.synchronize()
        if not self.checksum.isfinite():
            raise DeviceError("The network's output is not finite: it overflowed. Pass --precision fp32.")
        return self.pixels.numpy()

    def probes(self) -> np.ndarray:
        """The embedding at the window's lattice points."""
        assert self.embedding is not None
        self.wait()
        return self.embedding.numpy()


class Transfer:
    """On CUDA, copies run from pinned memory on streams of their own, beside the arithmetic."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._cuda = device, device.type == "cuda"
        if self._cuda:
            self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def stage(self, pixels: Pixels) -> Tensor:
        """Make pixels ready to be sent. For reader threads."""
        if not self._cuda:
            return torch.from_numpy(pixels)
        with torch.cuda.device(self._device):
            pinned = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=True)
        pinned.numpy()[:] = pixels  # torch's own copy would start a team of threads in every reader
        return pinned

    def send(self, staged: Tensor) -> Tensor:
        if not self._cuda:
            return staged.to(self._device)
        compute = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._up):
            pixels = staged.to(self._device, non_blocking=True)
        compute.wait_stream(self._up)
        pixels.record_stream(compute)
        return pixels

    def fetch(self, head: Tensor, embedding: Tensor | None = None) -> Arriving:
        """Turn the head's output for one window into pixels, and start bringing them back."""
        # On a CPU, in bands that stay in the cache.
        rows = _BAND_PIXELS // head.shape[3] + 1 if head.device.type == "cpu" else head.shape[2]
        image, total = (
            head.new_empty((*head.shape[2:], 3), dtype=torch.uint8),
            head.new_zeros((), dtype=torch.float32),
        )
        for band, place in zip(head.split(rows, 2), image.split(rows), strict=True):
            values = band.float()
            total += values.sum()
            place.copy_(to_pixels(values.tanh())[0])
        results = image, total
        extra = () if embedding is None else (embedding.contiguous(),)
        if not self._cuda:
            return Arriving(results[0].cpu(), results[1].cpu(), None, *(t.cpu() for t in extra))
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            pixels, checksum, *rest = (t.to("cpu", non_blocking=True) for t in (*results, *extra))
        for result in (*results, *extra):
            result.record_stream(self._down)
        arrived = torch.cuda.Event(blocking=True)  # the waiting thread sleeps, leaving its core to JPEG
        arrived.record(self._down)
        return Arriving(pixels, checksum, arrived, *rest)
