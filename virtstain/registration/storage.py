"""The transform file: JSON, with its version."""

import base64
import json
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from virtstain.errors import RegistrationError
from virtstain.files import StrPath, write_whole
from virtstain.registration.frames import Frame
from virtstain.registration.transform import GLASS, LEFT_OUT, Side, Transform
from virtstain.registration.warp import Scaling, Warp
from virtstain.slides.geojson import MAX_COORDINATE
from virtstain.slides.provenance import Position, Record, Scale

FORMAT, FORMAT_VERSION = "virtstain-transform", 1
_MAX_BYTES, _MAX_CELLS = 1 << 28, 1 << 25

_Row = tuple[Position, Position, Position]
_Count = Annotated[int, Field(ge=2)]


class _Grid(Record):
    x: Position
    y: Position
    spacing: Scale
    rows: _Count
    columns: _Count
    data: str
    """Base64 of zlib of the values, row by row."""

    @classmethod
    def of(cls, place: Scaling, values: np.ndarray) -> "_Grid":
        data = base64.b64encode(zlib.compress(values.tobytes())).decode()
        return cls(
            x=place.x, y=place.y, spacing=place.scale, rows=len(values), columns=values.shape[1], data=data
        )

    @property
    def place(self) -> Scaling:
        return Scaling(self.x, self.y, self.spacing)

    def values(self, dtype: str) -> Any:
        size = self.rows * self.columns * np.dtype(dtype).itemsize
        raw = zlib.decompressobj().decompress(base64.b64decode(self.data), size + 1)
        if len(raw) != size:
            raise ValueError("a grid's data does not fit its size")
        return np.frombuffer(raw, dtype).reshape(self.rows, self.columns, -1)


class _Piece(Record):
    affine: tuple[_Row, _Row]
    offsets: _Grid
    evidence: float


class _Side(Record):
    frame: Frame
    labels: _Grid


class _File(Record):
    format: Literal["virtstain-transform"] = "virtstain-transform"
    format_version: Literal[1] = 1
    fixed: _Side
    moving: _Side
    pieces: list[_Piece] = Field(min_length=1, max_length=LEFT_OUT - 1)


def save_transform(path: Path, transform: Transform) -> None:
    fixed, moving = (
        _Side(frame=side.frame, labels=_Grid.of(side.grid, side.labels))
        for side in (transform.fixed, transform.moving)
    )
    pieces = [
        _Piece(
            affine=warp.affine.tolist(),
            offsets=_Grid.of(warp.grid, warp.offsets.astype("<f4")),
            evidence=evidence,
        )
        for warp, evidence in zip(transform.warps, transform.evidence, strict=True)
    ]
    write_whole(path, _File(fixed=fixed, moving=moving, pieces=pieces).model_dump_json(indent=1).encode())


def load_transform(path: StrPath) -> Transform:
    """Read a file that `register` wrote."""
    try:
        if Path(path).stat().st_size > _MAX_BYTES:
            raise ValueError("it is over 256 MB")
        fields = json.loads(Path(path).read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError("it is another kind of file")
        if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
            raise RegistrationError(
                f"{path} has format version {version}, from a newer virtstain. Upgrade virtstain."
            )
        return _transform(_File.model_validate(fields))
    except OSError as error:
        raise RegistrationError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (ValueError, zlib.error, RecursionError) as error:
        cause = " ".join(str(error).split("\n")[:3])
        raise RegistrationError(
            f"{path} is not a valid transform: {cause}. Register the slides again."
        ) from error


def _transform(file: _File) -> Transform:
    grids = (file.fixed.labels, file.moving.labels, *(piece.offsets for piece in file.pieces))
    if sum(grid.rows * grid.columns for grid in grids) > _MAX_CELLS:
        raise ValueError("its grids are too large")
    warps = tuple(
        Warp(np.array(piece.affine), piece.offsets.place, piece.offsets.values("(2,)<f4").astype(np.float64))
        for piece in file.pieces
    )
    if not all((np.abs(warp.offsets) < MAX_COORDINATE).all() for warp in warps):
        raise ValueError("an offset is no distance on a slide")
    if not all(abs(np.linalg.det(warp.affine[:, :2])) > 1e-12 and warp.least_area() > 0 for warp in warps):
        raise ValueError("it folds")
    fixed, moving = (
        Side(s.frame, s.labels.values("u1")[..., 0], s.labels.place) for s in (file.fixed, file.moving)
    )
    for side in (fixed, moving):
        numbers = set(np.unique(side.labels).tolist()) - {GLASS, LEFT_OUT}
        if not numbers or max(numbers) > len(warps):
            raise ValueError("its labels do not fit its pieces")
    return Transform(fixed, moving, warps, tuple(piece.evidence for piece in file.pieces))
