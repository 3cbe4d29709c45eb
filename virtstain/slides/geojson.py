"""Areas drawn in QuPath, from GeoJSON in level-0 pixels."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from virtstain.errors import SlideError
from virtstain.geometry import Box

Polygon = list[NDArray[np.float64]]
"""The outline and then the holes, each as rows of x, y."""

MAX_BYTES = 1 << 30
MAX_COORDINATE = 10**7


def is_geojson(path: Path) -> bool:
    return path.suffix.lower() in (".geojson", ".json")


def load_geojson(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SlideError(f"{path} is over 1 GB. Export only the annotations, without detections.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SlideError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise SlideError(f"{path} is not valid JSON ({error}). Export it again as GeoJSON.") from error


@dataclass(frozen=True)
class Region:
    name: str
    kind: str
    """QuPath's classification."""
    polygons: list[Polygon]


def read_regions(path: Path) -> list[Region]:
    """Every feature that has an area. Points and lines are passed over."""
    regions: list[Region] = []
    try:
        for feature in _features(load_geojson(path)):
            if polygons := [[_ring(ring) for ring in rings] for rings in _polygons(feature) if rings]:
                properties = feature.get("properties") or {}
                kind = properties.get("classification") or ""
                kind = (
                    kind.get("name") or ": ".join(kind.get("names", ())) if isinstance(kind, dict) else kind
                )
                regions.append(Region(str(properties.get("name") or len(regions) + 1), str(kind), polygons))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SlideError(f"{path} is not valid GeoJSON ({error}). Export it again from QuPath.") from error
    return regions


def read_polygons(path: Path, scanned: Box | None) -> list[Polygon]:
    if not (polygons := [polygon for region in read_regions(path) for polygon in region.polygons]):
        raise SlideError(f"{path} holds no polygon. Draw an area, and export it as GeoJSON.")
    refuse_cropped(path, outlines(polygons), scanned)
    return polygons


def outlines(polygons: list[Polygon]) -> NDArray[np.float64]:
    return np.concatenate([np.empty((0, 2)), *(polygon[0] for polygon in polygons)])


def refuse_cropped(path: Path, points: NDArray[np.float64], scanned: Box | None) -> None:
    """QuPath crops MRXS and SCN slides to their `scanned` area, and counts from its corner."""
    if scanned is None or not len(points):
        return
    corner, size = (scanned.x, scanned.y), (scanned.width, scanned.height)
    on_scan = ((points >= corner) & (points - corner <= size)).all(1)
    if on_scan.mean() < 0.5 and (points <= size).all():
        raise SlideError(
            f"{path} misses the slide's scanned area, and seems to count from that area's corner, as QuPath "
            f"does. Add {scanned.x} to x and {scanned.y} to y, or open the slide in QuPath with --no-crop."
        )


def bounding_box(polygons: list[Polygon]) -> Box:
    points = outlines(polygons)
    return Box.from_edges(*map(int, np.floor(points.min(0))), *map(int, np.ceil(points.max(0))))


def _features(node: Any) -> Iterator[Any]:
    if isinstance(node, list):
        for child in node:
            yield from _features(child)
    elif node is not None:
        yield from _features(node["features"]) if "features" in node else [node]


def _polygons(node: Any) -> Iterator[Any]:
    if isinstance(node, list):
        for child in node:
            yield from _polygons(child)
    elif node is None:
        return
    elif node.get("type") == "Polygon":
        yield node["coordinates"]
    elif node.get("type") == "MultiPolygon":
        yield from node["coordinates"]
    else:
        yield from _polygons([node.get(key) for key in ("geometry", "geometries")])


def _ring(coordinates: Any) -> NDArray[np.float64]:
    ring = np.array(coordinates, np.float64)[:, [0, 1]]
    if not (np.abs(ring) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a pixel position")
    return ring
