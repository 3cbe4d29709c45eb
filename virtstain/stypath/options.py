"""What can be chosen for StyPath. This module imports nothing heavy."""

from dataclasses import dataclass

from virtstain.errors import UsageError, check_range
from virtstain.files import StrPath

PER_CLASS = 300
COUNTS = (100, 200, PER_CLASS)
PASSES = 50
ITERATIONS, PAPER_ITERATIONS = 60, 100
"""With a preconditioner, and without one, for about the same loss."""
MOST_PER_CLASS, MOST_PASSES = 1_000_000, 1000


@dataclass(frozen=True, kw_only=True)
class StyleOptions:
    """Each field, here and below, is the command's option of the same name."""

    backbone: StrPath | None = None
    """`vgg19`, `vgg16` or a weights file. By default VGG19, or VGG16 if the hub refuses that."""
    alpha: float = 2e-4
    iterations: int = ITERATIONS
    style_size: int = 512
    """An image with a longer short side is styled at this size, and the change is added at full size."""
    batch_size: int | None = None
    device: str | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        check_range("--alpha", self.alpha, 1e-8, 1000)
        check_range("--iterations", self.iterations, 2, 100_000)
        check_range("--style-size", self.style_size, 16, 4096)
        check_range("--batch-size", self.batch_size, 1, 4096)
        if self.precision is not None and self.precision.lower() not in ("fp32", "bf16"):
            raise UsageError(f"--precision {self.precision} cannot hold Gram matrices. Use fp32 or bf16.")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(StyleOptions):
    label_column: str | None = None
    group_column: str | None = None
    seed: int = 0
    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("--seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class AugmentOptions(DatasetOptions):
    per_class: int | None = None
    """By default 300, or the size of the class if that is less."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("--per-class", self.per_class, 1, MOST_PER_CLASS)


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions(DatasetOptions):
    counts: tuple[int, ...] | None = None
    """StyPath images a class, for each arm. By default 100, 200 and 300, but at most the class's size."""
    folds: int = 5
    split_by_image: bool = False
    size: int = 256
    epochs: int = 200
    equal_steps: bool = False
    """Every arm takes as many steps as the one without new images. In the paper, more images mean more."""
    train_batch_size: int = 10
    learning_rate: float = 1e-4
    dropout: float = 0.1
    passes: int = PASSES
    classifier_weights: StrPath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.counts is not None and not self.counts:
            raise UsageError("--counts is empty. Give at least one, such as 300.")
        for count in self.counts or ():
            check_range("--counts", count, 1, MOST_PER_CLASS)
        check_range("--folds", self.folds, 2, 100)
        check_range("--size", self.size, 32, 2048)
        check_range("--epochs", self.epochs, 1, 100_000)
        check_range("--train-batch-size", self.train_batch_size, 2, 4096)
        check_range("--learning-rate", self.learning_rate, 1e-8, 1)
        check_range("--dropout", self.dropout, 0.001, 0.9)
        check_range("--passes", self.passes, 2, MOST_PASSES)
