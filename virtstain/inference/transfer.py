"""Moving 8-bit pixels to and from the device without making it wait."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from virtstain.errors import DeviceError
from virtstain.geometry import Box
from virtstain.nets.fast import Band
from virtstain.slides.readers.base import Pixels


@dataclass(frozen=True)
class Arriving:
    """A window's result, perhaps still on its way."""

    pixels: Tensor
    checksum: Tensor
    embedding: Tensor
    marker: Tensor
    """(H, W), or without columns if the network has no marker branch."""
    arrived: torch.cuda.Event | None = None

    def wait(self) -> Pixels:
        if self.arrived is not None:
            self.arrived.synchronize()
        if not self.checksum.isfinite():
            raise DeviceError("The network's output is not finite: it overflowed. Pass --precision fp32.")
        return self.pixels.numpy()

    def marker_map(self) -> Pixels:
        """The marker's probability, out of 255."""
        self.wait()
        return self.marker.numpy()

    def probes(self) -> np.ndarray:
        """The embedding at the window's lattice points."""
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

    def fetch(self, bands: Iterable[Band], core: Box, to_pixels: Callable[[Tensor], Tensor]) -> Arriving:
        """Turn one window's bands into pixels while they are in the cache, and start bringing them back."""
        image = torch.empty(*core.shape, 3, dtype=torch.uint8, device=self._device)
        total, probes, markers, top = torch.zeros((), device=self._device), [], [], 0
        for head, probed in bands:
            total += head.sum(dtype=torch.float32)
            pixels = to_pixels(head)[0]
            image[top : top + len(pixels)] = pixels[..., :3]
            markers.append(pixels[..., 3:].flatten(1).clone())
            top += len(pixels)
            probes.append(probed)
        results = image, total, torch.cat(probes), torch.cat(markers)
        if not self._cuda:
            pixels, checksum, embedding, marker = (result.cpu() for result in results)
            return Arriving(pixels, checksum, embedding, marker)
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            pixels, checksum, embedding, marker = (result.to("cpu", non_blocking=True) for result in results)
        for result in results:
            result.record_stream(self._down)
        arrived = torch.cuda.Event(blocking=True)  # the waiting thread sleeps, leaving its core to JPEG
        arrived.record(self._down)
        return Arriving(pixels, checksum, embedding, marker, arrived)
