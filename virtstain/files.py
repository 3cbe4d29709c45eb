"""Fingerprints of inputs, and outputs that appear whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from virtstain.errors import BusyError, OutputError

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]

WORK_SUFFIX = ".virtstain-partial"
_SAMPLES, _SAMPLE_BYTES = 128, 1 << 16


def as_paths(given: Paths | None) -> list[Path]:
    return [Path(path) for path in ([given] if isinstance(given, str | os.PathLike) else given or [])]


def digest(*parts: object) -> str:
    """A short hash of values whose `repr` is stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def files_under(paths: Iterable[Path]) -> list[Path]:
    """The files among `paths` and inside them, in a fixed order, without file browsers' own."""
    found = (sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths)
    return [f for group in found for f in group if f.is_file() and f.name not in (".DS_Store", "Thumbs.db")]


def fingerprint(files: Sequence[Path]) -> str:
    """Identifies content wherever it is copied to: every file's size, and at most 8 MB spread over them."""
    sizes = [file.stat().st_size for file in files]
    hashed = hashlib.sha256(repr(sizes).encode())
    step = max(sum(sizes) // _SAMPLES, _SAMPLE_BYTES)
    offset = 0
    for file, size in zip(files, sizes, strict=True):
        if offset < size:
            with file.open("rb") as stream:
                while offset < size:
                    stream.seek(offset)
                    hashed.update(stream.read(_SAMPLE_BYTES))
                    offset += step
        offset -= size
    return hashed.hexdigest()[:32]


def change_stamp(files: Sequence[Path]) -> str:
    """Changes whenever a file is written to, which a sampled fingerprint may miss."""
    return digest([file.stat().st_mtime_ns for file in files])


def sync(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


@contextmanager
def writing(path: Path, remedy: str = "Free some space or choose another place.") -> Iterator[None]:
    """Report the system's refusals as failures to write `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {error.strerror or error}. {remedy}") from error


def protect(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, holds one, or lies inside one."""
    target = output.resolve()
    for path in inputs:
        source = path.resolve()
        nested = target.is_relative_to(source) or source.is_relative_to(target)
        if nested or (os.path.lexists(target) and source.exists() and target.samefile(source)):
            raise OutputError(f"{output} would change the input {path}. Choose another output.")


def refuse_existing(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise OutputError(f"{path} already exists. Pass --overwrite to replace it.")


def check_output(path: Path, overwrite: bool) -> None:
    """For a file that is written only after long work: refuse now what would be refused then."""
    refuse_existing(path, overwrite)
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise OutputError(f"{path} cannot be written: {folder} is read-only, or no folder. Choose another.")


def write_whole(path: Path, data: bytes) -> None:
    """Write a small file beside its destination, then rename it."""
    staged = path.with_name(f".{secrets.token_hex(8)}{WORK_SUFFIX}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            staged.write_bytes(data)
            sync(staged)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


class Workspace:
    """A locked folder beside an output, in which it is made. It outlives a failure if it holds anything."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output.with_name(output.name + WORK_SUFFIX)
        self._replaced = self.folder / "replaced"
        self._lock = FileLock(self.folder / "lock", timeout=0, thread_local=False)
        self._finished = False

    def __enter__(self) -> "Workspace":
        with writing(self.output, "Choose a folder that you can write to."):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise BusyError(
                    f"{self.output} is being written by another run. Wait for it, or choose another output."
                ) from None
            if self._replaced.exists() and not os.path.lexists(self.output):
                self._replaced.rename(self.output)  # a run died between the two renames of `publish`
        return self

    def publish(self, staged: Path) -> None:
        """Move a finished file or folder to the output's place, replacing what is there."""
        if staged.is_dir() and os.path.lexists(self.output):
            shutil.rmtree(self._replaced, ignore_errors=True)
            self.output.rename(self._replaced)
        staged.replace(self.output)
        self._finished = True

    def __exit__(self, *_: object) -> None:
        if self._finished:
            for entry in self.folder.iterdir():
                if entry.is_symlink():
                    entry.unlink()
                shutil.rmtree(entry, ignore_errors=True)  # leaves the lock, which is a file
        if [entry.name for entry in self.folder.iterdir()] == ["lock"]:
            # While still held: a run that opened this file meanwhile finds it gone and locks a new one.
            shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.release()
