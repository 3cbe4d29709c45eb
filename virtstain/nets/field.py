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

    `table` is (rows, columns, 2, channels of all layers) for the grid cells in `cells`.
    """

    def __init__(self, table: Tensor, cells: Box, cell_size: int, channels: Sequence[int]) -> None:
        self._tables = table.split(list(channels), dim=3)
        self._cells, self._cell_size = cells, cell_size
        self._across: dict[int, Tensor] = {}

    def __call__(self, x: Tensor, layer: int, place: Place, relu: bool) -> Tensor:
        table, (_, channels, height, width) = self._tables[layer], x.shape
        if layer not in self._across:
            self._across[layer] = self._weights(place.x, width, place.span, self._cells.x, table, 1).to(
                x.dtype
            )
        across = self._across[layer].expand(height, -1, -1)
        down = self._weights(place.y, height, place.span, self._cells.y, table, 0)
        # The pixels of a group share their statistics.
        rows = torch.tensordot(down, table, 1).repeat(1, 1, 1, channels // table.shape[3]).to(x.dtype)
        pixels = x[0].permute(1, 2, 0)
        pixels.baddbmm_(across, rows[:, :, 0].contiguous(), alpha=-1)
        pixels.div_(torch.bmm(across, rows[:, :, 1].contiguous()))
        return x.relu_() if relu else x

    def _weights(
        self, start: int, count: int, span: int, first_cell: int, table: Tensor, axis: int
    ) -> Tensor:
        """(count, cells): each pixel's share of each cell along one axis."""
        cells = torch.arange(table.shape[axis], device=table.device)
        # Constant over each stride, so that layouts that group pixels differently agree.
        pixels = (torch.arange(count, device=table.device) + start) * span // STRIDE * STRIDE
        positions = (pixels - first_cell * self._cell_size - self._cell_size // 2) / self._cell_size
        return (1 - (positions.clamp(0, len(cells) - 1)[:, None] - cells).abs()).clamp_(min=0)
