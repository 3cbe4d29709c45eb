"""What a generator is made of. This module imports no torch, so that cards load quickly."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

STRIDE = 4
"""A generator's total stride: a window's origin must be a multiple of it."""
COLOUR_FEATURES = 6
"""A square of tissue is described by its mean embedding, and by the mean and deviation of its colours."""
InputFault = Literal["other-stain", "wrong-scale", "blurred"]
INPUT_FAULTS: tuple[InputFault, ...] = get_args(InputFault)
"""What a model of the marker family can recognise in its input."""


class Architecture(BaseModel):
    """A ResNet generator (Johnson et al. 2016) as CycleGAN, CUT and ASP vary it, or a small student.

    In the marker family, `width` and `blocks` are those of the marker branch's first stage.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: Literal["resnet", "student", "marker"] = "resnet"
    width: int = Field(default=64, ge=1, le=512)
    blocks: int = Field(default=6, ge=0, le=64)
    norm: Literal["instance", "fixed", "none"] = "instance"
    """Statistics come from the input, are stored with the weights, or are not used."""
    down: Literal["stride", "blur"] = "stride"
    up: Literal["transpose", "blur"] = "transpose"

    @model_validator(mode="after")
    def _fits_the_family(self) -> "Architecture":
        if self.family == "student" and (self.norm, self.down, self.up) != ("none", "stride", "transpose"):
            raise ValueError("a student has no norms and no blur")
        if self.family == "marker" and (self.norm, self.down, self.up) != ("fixed", "stride", "transpose"):
            raise ValueError("a marker branch has fixed norms and no blur")
        if self.family == "marker" and not 1 <= self.blocks <= 6:
            raise ValueError("a marker branch has 1 to 6 blocks a stage")
        return self

    @property
    def embedding_channels(self) -> int:
        return self.width if self.family == "student" else 4 * self.width

    def __str__(self) -> str:
        if self.family == "student":
            return f"student, {self.blocks} blocks, width {self.width}, no norm"
        if self.family == "marker":
            return f"marker branch (ResNet, 3 stages of {self.blocks} blocks, width {self.width}) and painter"
        blur = ", anti-aliased" if "blur" in (self.down, self.up) else ""
        norm = {"instance": "instance norm", "fixed": "frozen statistics", "none": "no norm"}[self.norm]
        return f"ResNet-{self.blocks}, width {self.width}, {norm}{blur}"
