"""Normalising by statistics that vary smoothly over the slide.

The idea is Dense Normalization's (Ho et al., ECCV 2024).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from virtstain.geometry import Box
from virtstain.nets.architecture import STRIDE
from virtstain.nets.stages import Place


class FieldNormaliser:
    """Interpolates bilinearly between the centres of cells, and holds the outermost values beyond them.

    `table` is (rows, columns, 2, channels of all layers) for the grid cells in `cells`, and serves `window`.
    """

    def __init__(
        self, table: Tensor, cells: Box, cell_size: int, window: Box, channels: Sequence[int]
    ) -> None:
        self._tables, self._window = table.split(list(channels), dim=3), window
        centres = cells.scale(cell_size).shift(cell_size // 2, cell_size // 2)
        # The field is constant over each stride, so that layouts that group pixels differently agree.
        axes = (
            (window.y - centres.y, window.height, cells.height),
            (window.x - centres.x, window.width, cells.width),
        )
        down, across = (_shares(*axis, cell_size, table.device) for axis in axes)
        self._shares = {
            span: (down.repeat_interleave(STRIDE // span, 0), across.repeat_interleave(STRIDE // span, 0))
            for span in (1, 2, STRIDE)
        }

    def __call__(self, x: Tensor, layer: int, place: Place, relu: bool) -> Tensor:
        table, (_, channels, height, width) = self._tables[layer], x.shape
        here = Box(place.x, place.y, width, height).within(self._window.cells(place.span))
        down, across = (shares[part] for shares, part in zip(self._shares[place.span], here, strict=True))
        across = across.to(x.dtype).expand(height, -1, -1)
        # The pixels of a group share their statistics.
        rows = torch.tensordot(down, table, 1).repeat(1, 1, 1, channels // table.shape[3]).to(x.dtype)
        pixels = x[0].permute(1, 2, 0)
        pixels.baddbmm_(across, rows[:, :, 0].contiguous(), alpha=-1)
        pixels.div_(torch.bmm(across, rows[:, :, 1].contiguous()))
        return x.relu_() if relu else x


def _shares(start: int, length: int, count: int, cell_size: int, device: torch.device) -> Tensor:
    """Each stride's share of each of `count` cells along one axis. `start` is from the first one's centre."""
    positions = (torch.arange(start, start + length, STRIDE, device=device) / cell_size).clamp(0, count - 1)
    return (1 - (positions[:, None] - torch.arange(count, device=device)).abs()).clamp_(min=0)
