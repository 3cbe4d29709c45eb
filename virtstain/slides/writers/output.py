"""An output slide's life: checked, locked, written or resumed, and put in place."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from virtstain.errors import OutputError, UsageError
from virtstain.files import Workspace, protect, refuse_existing, writing
from virtstain.geometry import Box
from virtstain.slides.provenance import Provenance
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import record_of
from virtstain.slides.writers import png
from virtstain.slides.writers.container import Canvas, Container
from virtstain.slides.writers.formats import Compression, Format, compression_for, format_of
from virtstain.slides.writers.pyramid import BLOCK, EncodedBlock, Pyramid
from virtstain.slides.writers.tiff import TiffContainer
from virtstain.threads import ahead

_RESUME = "Finished work is kept: mend the cause and run the same command again."


@dataclass(frozen=True)
class Output:
    """Making one checks it, so that a wrong path is refused before any work."""

    path: Path
    compression: Compression | None = None
    overwrite: bool = False
    inputs: Sequence[Path] = ()

    def __post_init__(self) -> None:
        compression_for(self.format, self.compression)
        with writing(self.path, "Choose another name."):
            protect(self.path, self.inputs)
            self._check_kind()

    @property
    def format(self) -> Format:
        return format_of(self.path)

    @property
    def encoding(self) -> str:
        return f"{self.format} {compression_for(self.format, self.compression)}"

    def record(self) -> Provenance | None:
        """That of the output, if it is there and is not to be replaced."""
        return None if self.overwrite or not self.path.exists() else record_of(self.path)

    def already_holds(self, job: str) -> bool:
        return (record := self.record()) is not None and record.job == job

    @contextmanager
    def open(self, canvas: Canvas, inspect: Callable[[Path], None] | None = None) -> Iterator[Pyramid]:
        """Give the pyramid, with whatever the same job left in it, and publish it on leaving.

        `inspect` sees the finished image just before that. Each job has a folder of its own, so that work
        with other settings is neither mixed in nor lost.
        """
        if self.format == Format.PNG and canvas.width * canvas.height > png.MAX_PIXELS:
            raise UsageError(
                f"{self.path} would be {canvas.width} x {canvas.height} px, and PNG is limited to "
                f"{png.MAX_PIXELS // 10**6} megapixels. Use .ome.tiff, or a smaller region."
            )
        with Workspace(self.path) as workspace, writing(self.path, _RESUME):
            refuse_existing(self.path, self.overwrite)
            folder = workspace.folder / canvas.provenance.job
            folder.mkdir(exist_ok=True)
            pyramid = Pyramid(self._container(folder, canvas))
            try:
                yield pyramid
                staged = pyramid.finish()
                if inspect is not None:
                    inspect(staged)
                refuse_existing(self.path, self.overwrite)
                self._check_kind()
                workspace.publish(staged)
            finally:
                if pyramid.is_empty:
                    shutil.rmtree(folder)

    def write(
        self,
        canvas: Canvas,
        render: Callable[[Box], Pixels | None],
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Fill the canvas block by block, on all cores. `render` returns None for glass."""
        with self.open(canvas) as pyramid:

            def encode(block: Box) -> tuple[Box, EncodedBlock | None]:
                pixels = None if pyramid.has(block) else render(block)
                return block, None if pixels is None else pyramid.encode(block, pixels)

            done = 0
            with ahead(encode, pyramid.bounds.split(BLOCK)) as blocks:
                for block, encoded in blocks:
                    if encoded is not None:
                        pyramid.commit(encoded)
                    done += block.area
                    if progress is not None:
                        progress(done, pyramid.bounds.area)

    def _check_kind(self) -> None:
        if self.path.is_dir():
            from virtstain.slides.writers.ome_zarr import is_our_store

            if self.format != Format.ZARR or not is_our_store(self.path):
                raise OutputError(
                    f"{self.path} holds files that virtstain did not write, and is never replaced. "
                    "Choose another output."
                )
        elif self.path.exists() and (self.format == Format.ZARR or not self.path.is_file()):
            raise OutputError(
                f"{self.path} exists, and is not of the kind to be written. Choose another output."
            )

    def _container(self, folder: Path, canvas: Canvas) -> Container:
        if self.format == Format.PNG:
            return png.PngContainer(folder, canvas)
        if self.format == Format.ZARR:
            from virtstain.slides.writers.ome_zarr import ZarrContainer

            return ZarrContainer(folder, canvas)
        compression = compression_for(self.format, self.compression)
        return TiffContainer(folder, canvas, compression, ome=self.format == Format.OME_TIFF)
