"""A card's feature statistics of the training tissue."""

from base64 import b64decode, b64encode
from typing import Annotated

import numpy as np
from pydantic import Field

from virtstain.metrics.familiarity import Cloud
from virtstain.slides.provenance import Record


class Familiarity(Record):
    squares: int = Field(gt=0)
    """How many squares of tissue they come from."""
    threshold: float = Field(gt=0)
    variances: tuple[Annotated[float, Field(gt=0)], ...] = Field(min_length=2)
    vectors: str = Field(repr=False)
    """Base64 of little-endian float32 rows: the mean, the scale, and each axis."""

    @classmethod
    def of(cls, cloud: Cloud, squares: int) -> "Familiarity":
        vectors = b64encode(np.vstack((cloud.mean, cloud.scale, cloud.axes)).astype("<f4").tobytes()).decode()
        return cls(
            squares=squares, threshold=cloud.threshold, variances=cloud.variances.tolist(), vectors=vectors
        )

    def cloud(self) -> Cloud:
        rows = np.frombuffer(b64decode(self.vectors), "<f4").reshape(len(self.variances) + 1, -1)
        if not (np.isfinite(rows).all() and (rows[1] > 0).all()):
            raise ValueError("the familiarity statistics are damaged")
        return Cloud(rows[0], rows[1], rows[2:], np.array(self.variances, np.float32), self.threshold)
