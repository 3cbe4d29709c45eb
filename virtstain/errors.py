"""Every error that virtstain raises on purpose. A message names the file, the cause and the remedy."""


class VirtstainError(Exception):
    """The root of virtstain's errors."""


class UsageError(VirtstainError):
    """An option's value is wrong, or contradicts another."""


class SlideError(VirtstainError):
    """A slide, or a file that describes one, cannot be read or used."""


class TableError(VirtstainError):
    """A table of points or slides cannot be read or used."""


class NoHeaderError(TableError):
    """No row of a table names the columns that are needed."""


class EmptyLabelsError(SlideError):
    """A mask or GeoJSON file labels nothing."""


class ModelError(VirtstainError):
    """A model or checkpoint cannot be read or used."""


class TrainingError(VirtstainError):
    """Training went wrong, and gave no model."""


class DeviceError(VirtstainError):
    """The device cannot run the network."""


class OutputError(VirtstainError):
    """An output cannot be written, or may not be."""


class BusyError(OutputError):
    """Another run is writing the output."""


class RegistrationError(VirtstainError):
    """Two slides cannot be aligned, or a transform cannot be read or used."""


def check_range(option: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{option} {value} is outside {least:,} to {most:,}.")
