"""What a generator is made of. This module imports no torch, so that cards load quickly."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

STRIDE = 4
"""A generator's total stride: a window's origin must be a multiple of it."""


class Architecture(BaseModel):
    """A ResNet generator (Johnson et al. 2016), in the variants that CycleGAN, CUT and ASP use."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: Literal["resnet"] = "resnet"
    width: int = Field(default=64, ge=1, le=512)
    blocks: int = Field(default=6, ge=0, le=64)
    norm: Literal["instance", "fixed", "none"] = "instance"
    """Statistics come from the input, are stored with the weights, or are not used."""
    down: Literal["stride", "blur"] = "stride"
    up: Literal["transpose", "blur"] = "transpose"

    def __str__(self) -> str:
        blur = ", anti-aliased" if "blur" in (self.down, self.up) else ""
        norm = {"instance": "instance norm", "fixed": "frozen statistics", "none": "no norm"}[self.norm]
        return f"ResNet-{self.blocks}, width {self.width}, {norm}{blur}"
