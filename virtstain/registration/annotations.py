"""Carrying points and QuPath annotations from the moving slide to the fixed one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from virtstain.errors import TableError
from virtstain.files import write_whole
from virtstain.registration.transform import LEFT_OUT, Direction
from virtstain.registration.warp import Points
from virtstain.slides.geojson import is_geojson, load_geojson, refuse_cropped
from virtstain.slides.slide import Slide
from virtstain.tables import read_table, write_table

_DEPTHS = {
    "Point": 0,
    "MultiPoint": 1,
    "LineString": 1,
    "MultiLineString": 2,
    "Polygon": 2,
    "MultiPolygon": 3,
}


def read_annotations(path: Path, slide: Slide) -> "PointTable | Shapes":
    """Read and check them, before any registration."""
    annotations = Shapes(path) if is_geojson(path) else PointTable(path)
    refuse_cropped(path, annotations.points, slide.scanned)
    reach = slide.bounds.grow(max(slide.bounds.shape) // 10)
    outside = ~(
        (annotations.points >= (reach.x, reach.y)) & (annotations.points <= (reach.right, reach.bottom))
    )
    if outside.any():
        x, y = annotations.points[outside.any(1)][0]
        raise TableError(
            f"{path} has the point {x:g}, {y:g}, far outside the moving slide "
            f"({slide.width} x {slide.height} px). Points are x, y in its level-0 pixels."
        )
    return annotations


def _warnings(direction: Direction, points: Points, torn: int) -> list[str]:
    guessed = int((direction.start.label_at(points) == LEFT_OUT).sum())
    counts = {
        f"{guessed} of the points lie on tissue with no partner; their places are guesses.": guessed,
        f"{torn} outlines span fragments that moved apart. Each follows one fragment only; check them.": torn,
    }
    return [message for message, count in counts.items() if count]


class PointTable:
    """A CSV with the columns x and y. Other columns are kept."""

    def __init__(self, path: Path) -> None:
        self._table = read_table(path, ("x", "y"))
        self.points = np.array([(row.number("x"), row.number("y")) for row in self._table.rows])

    def write(self, path: Path, direction: Direction) -> list[str]:
        x, y = self._table.columns["x"], self._table.columns["y"]
        rows = (
            [{x: point[0], y: point[1]}.get(index, cell) for index, cell in enumerate(row.cells)]
            for row, point in zip(self._table.rows, direction(self.points).round(2).tolist(), strict=True)
        )
        header = [{x: "x", y: "y"}.get(index, title) for index, title in enumerate(self._table.header)]
        write_table(path, header, rows)
        return _warnings(direction, self.points, 0)


class Shapes:
    """GeoJSON. Classes, names and measurements are kept."""

    def __init__(self, path: Path) -> None:
        self._document = load_geojson(path)
        try:
            self._geometries = list(_geometries(self._document))
            lines = [line for g in self._geometries for line in _lines(g["coordinates"], _DEPTHS[g["type"]])]
            self.points = np.concatenate(lines)
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise TableError(f"{path} holds no valid GeoJSON shapes. Export it again from QuPath.") from error

    def write(self, path: Path, direction: Direction) -> list[str]:
        torn = 0

        def moved(coordinates: Any, depth: int, is_line: bool) -> Any:
            nonlocal torn
            if depth > 1 or not coordinates:
                return [moved(part, depth - 1, is_line) for part in coordinates]
            (points,) = _lines(coordinates, depth)
            carried, is_torn = _carry_line(points, direction) if is_line else (direction(points), False)
            torn += is_torn
            return (carried if depth else carried[0]).round(2).tolist()

        for geometry in self._geometries:
            kind = geometry["type"]
            geometry["coordinates"] = moved(
                geometry["coordinates"], _DEPTHS[kind], not kind.endswith("Point")
            )
            geometry.pop("isEllipse", None)  # QuPath would redraw it from its bounding box
        write_whole(path, json.dumps(self._document).encode())
        return _warnings(direction, self.points, torn)


def _geometries(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for child in node:
            yield from _geometries(child)
    elif isinstance(node, dict):
        node.pop("bbox", None)
        if node.get("type") in _DEPTHS:
            yield node
        yield from _geometries(
            [
                node.get(key)
                for key in (
                    "features",
                    "geometry",
                    "nucleusGeometry",
                    "geometries",
                    "properties",
                    "childObjects",
                )
            ]
        )


def _lines(coordinates: Any, depth: int) -> Iterator[Points]:
    if depth > 1:
        for part in coordinates:
            yield from _lines(part, depth - 1)
    elif coordinates:
        yield np.array(coordinates if depth else [coordinates], np.float64)[:, [0, 1]]


def _carry_line(points: Points, direction: Direction) -> tuple[Points, bool]:
    """The line, with more vertices so that it can bend, and whether pieces would have torn it apart."""
    step = max(4 * direction.start.grid.scale, 1)
    counts = np.ceil(np.linalg.norm(np.diff(points, axis=0), axis=1) / step).clip(1)
    ends = np.concatenate(([0], counts.cumsum()))
    points = np.column_stack([np.interp(np.arange(ends[-1] + 1), ends, axis) for axis in points.T])
    carried, pieces = direction(points), direction.start.piece_at(points)
    jumps = np.linalg.norm(np.diff(carried, axis=0), axis=1)[pieces[1:] != pieces[:-1]]
    if jumps.max(initial=0) < 10 * direction.end.grid.scale:
        return carried, False
    return direction(points, np.full_like(pieces, np.bincount(pieces).argmax())), True
