"""Style transfer for many pairs of images, in memory that does not depend on their number."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional as F

from virtstain.errors import DeviceError
from virtstain.nets.devices import choose_training_target, running_on, within_memory
from virtstain.nets.kernels import Target
from virtstain.stypath.backbone import Backbone
from virtstain.stypath.images import LEAST_SIDE
from virtstain.stypath.lbfgs import minimise
from virtstain.stypath.objective import Features, Objective
from virtstain.stypath.options import StyleOptions
from virtstain.threads import Behind, ahead

_BAND_PIXELS = 1 << 14
"""On a CPU. Larger tensors come fresh from the system each time, and fault on every page."""
_BATCH_PIXELS = 1 << 21
"""On a GPU: 32 images of 256 px, in about 4 GB."""

Shape = tuple[int, int]
Load = Callable[[int], tuple[Tensor, Tensor]]
"""From the number of a pair to its content and style, each (3, H, W) in [0, 1]."""
Save = Callable[[int, Tensor], None]


def style_target(device: str | None, precision: str | None) -> Target:
    """By default bf16 where the device has it natively, and otherwise fp32."""
    target = choose_training_target(device, precision and precision.lower())
    return Target(target.device, torch.float32) if target.dtype == torch.float16 else target


def resized(image: Tensor, shape: Shape) -> Tensor:
    """(3, H, W) at another size."""
    if image.shape[1:] == shape:
        return image
    return F.interpolate(image[None], shape, mode="bicubic", antialias=True)[0]


class Stylist:
    def __init__(self, backbone: Backbone, options: StyleOptions) -> None:
        self.target, self._options = style_target(options.device, options.precision), options
        self.on_cpu = self.target.device.type == "cpu"
        self._features = Features(backbone.convolutions, self.target, _BAND_PIXELS if self.on_cpu else 0)

    def run(self, shapes: Sequence[Shape], load: Load, save: Save, share_cores: bool = False) -> None:
        """Style one pair for each of the contents' `shapes`. `load` and `save` are called from threads.

        `share_cores` lets a few images use all cores, at the price of rounding that depends on their number.
        """
        with within_memory(self.target, "Lower --batch-size or --style-size."):
            if self.on_cpu:
                self._on_cores(len(shapes), load, save, share_cores)
            else:
                self._in_batches(shapes, load, save)

    def _on_cores(self, count: int, load: Load, save: Save, share_cores: bool) -> None:
        """An image to a core. No core waits for another, and no bit depends on how many there are."""
        cores, numbers, stop = torch.get_num_threads(), iter(range(count)), threading.Event()
        workers = max(min(cores, count, self._options.batch_size or cores), 1)

        @torch.no_grad()
        def work() -> None:
            torch.get_num_threads()  # a thread's first call into torch would undo the next line
            torch.set_num_threads(cores // workers if share_cores else 1)
            try:
                for number in numbers:
                    content, style = load(number)
                    (change,) = self._changes([(self._shrunk(content), self._shrunk(style))], stop)
                    save(number, _changed(content, change))
            except CancelledError:
                pass
            except BaseException:
                stop.set()
                raise

        with ThreadPoolExecutor(workers, "virtstain-style") as pool:
            try:
                for worker in [pool.submit(work) for _ in range(workers)]:
                    worker.result()
            finally:
                stop.set()
                pool.shutdown()
                torch.set_num_threads(cores)

    def _in_batches(self, shapes: Sequence[Shape], load: Load, save: Save) -> None:
        """Images of one shape together, with reading and writing on threads beside them."""
        by_shape = defaultdict(list)
        for number, shape in enumerate(shapes):
            by_shape[self._working_shape(shape)].append(number)
        batches = []
        for shape, numbers in by_shape.items():
            size = self._options.batch_size or max(_BATCH_PIXELS // math.prod(shape), 1)
            batches += [numbers[start : start + size] for start in range(0, len(numbers), size)]

        def prepare(number: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            content, style = load(number)
            return content, (self._shrunk(content), self._shrunk(style))

        def finish(done: tuple[int, Tensor, Tensor]) -> None:
            number, content, change = done
            save(number, _changed(content, change))

        with (
            ahead(prepare, (number for batch in batches for number in batch)) as prepared,
            Behind(finish, lambda _: None) as saving,
            running_on(self.target),
            torch.autocast(self.target.device.type, enabled=False),
        ):
            torch.backends.cudnn.benchmark = False  # tuning takes seconds a shape, and varies between runs
            for batch in batches:
                contents, pairs = zip(*islice(prepared, len(batch)), strict=True)
                changes = self._changes(pairs, threading.Event()).to(contents[0].device)
                for done in zip(batch, contents, changes, strict=True):
                    saving.put(done)

    def _changes(self, pairs: Sequence[tuple[Tensor, Tensor]], stop: threading.Event) -> Tensor:
        """What to add to each content, which are all of one shape."""
        device, features = self.target.device, self._features
        contents, styles = torch.stack([content for content, _ in pairs]).to(device), [s for _, s in pairs]
        alike = len({style.shape for style in styles}) == 1
        grams = [features.grams(s.to(device)) for s in ([torch.stack(styles)] if alike else _each(styles))]
        targets = [torch.cat(layer) for layer in zip(*grams, strict=True)]
        objective = Objective(features, contents, targets, self._options.alpha)

        def evaluate(images: Tensor) -> tuple[Tensor, Tensor]:
            if stop.is_set():
                raise CancelledError
            return objective(images)

        styled, losses = minimise(evaluate, contents, self._options.iterations)
        if not losses.isfinite().all():
            raise DeviceError("The style loss overflowed. Check --backbone and --alpha.")
        return styled - contents

    def _working_shape(self, shape: Shape) -> Shape:
        """A short side of at most `style_size`, and at most four times the area of that square."""
        side = self._options.style_size
        scale = min(1, side / min(shape), 2 * side / math.sqrt(math.prod(shape)))
        height, width = (max(int(length * scale + 1e-6), LEAST_SIDE) for length in shape)
        return height, width

    def _shrunk(self, image: Tensor) -> Tensor:
        return resized(image, self._working_shape((image.shape[1], image.shape[2]))).clamp(0, 1)


def _each(images: Sequence[Tensor]) -> list[Tensor]:
    return [image[None] for image in images]


def _changed(content: Tensor, change: Tensor) -> Tensor:
    """Enlarging the change, and not the result, keeps the detail of a large image."""
    return (content + resized(change, (content.shape[1], content.shape[2]))).clamp_(0, 1)
