"""Every error that virtstain raises on purpose. A message names the file, the cause and the remedy."""


class VirtstainError(Exception):
    """The root of virtstain's errors."""


class UsageError(VirtstainError):
    """An option's value is wrong, or contradicts another."""


class SlideError(VirtstainError):
    """A slide, or a file that describes one, cannot be read or used."""


class TableError(VirtstainError):
    """A table of points or slides cannot be read or used."""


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
