"""Slides on Dask distributed: one task a slide, and one worker a GPU."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from uuid import UUID, uuid4

from virtstain import __version__
from virtstain.cohort.members import Member
from virtstain.cohort.records import SlideRecord
from virtstain.cohort.station import IN_HAND, Order, Station, failure
from virtstain.errors import DeviceError, ModelError, OutputError
from virtstain.modelstore.card import builtin_models
from virtstain.modelstore.model import Model, load_model

try:
    import distributed
except ImportError as error:
    raise DeviceError(
        'Several devices, or --scheduler, need Dask. Install the cluster extra: pip install ".[cluster]"'
    ) from error

Futures = dict["distributed.Future[SlideRecord]", Member]

_LOOPBACK = "127.0.0.1"
_PATIENCE = 120
"""A worker that is being shut down holds its slide's lock a little longer than Dask waits."""
_loading = threading.Lock()
_stations: dict["_Brief", Station] = {}
_dismissed: set[UUID] = set()


@dataclass(frozen=True)
class _Brief:
    """What a worker needs to set up its station."""

    order: Order
    model: str
    weights_sha256: str
    devices: tuple[str, ...]
    """By the worker's number. Empty if the workers are not ours."""
    version: str = __version__
    run: UUID = field(default_factory=uuid4)


@contextmanager
def on_cluster(
    members: Sequence[Member], model: Model, order: Order, devices: Sequence[str], scheduler: str | None
) -> Iterator[Iterator[SlideRecord]]:
    """Records as slides finish: on the workers of `scheduler`, or on new ones for `devices`."""
    # A worker has its own copy of the built-in models, perhaps elsewhere.
    name = model.folder.name if model.folder in builtin_models().values() else str(model.folder.resolve())
    brief = _Brief(order, name, model.card.weights_sha256, () if scheduler else tuple(devices))
    with ExitStack() as stack:
        try:
            where = scheduler or stack.enter_context(local_cluster(len(devices)))
            client = stack.enter_context(distributed.Client(where, set_as_default=False))
        except (OSError, ValueError) as error:
            what = f"--scheduler {scheduler} cannot be reached" if scheduler else "Dask cannot start"
            raise DeviceError(f"{what}: {error}. Check the address, and that it runs.") from error
        futures: Futures = {}
        if scheduler:
            stack.callback(_call_off, client, futures, brief)
        yield _records(client, futures, members, brief)


def _records(
    client: distributed.Client,
    futures: Futures,
    members: Sequence[Member],
    brief: _Brief,
) -> Iterator[SlideRecord]:
    futures |= zip(client.map(_stain, members, brief=brief, pure=False), members, strict=True)
    suspects = []
    for future in distributed.as_completed(list(futures), loop=client.loop):
        member = futures.pop(future)
        try:
            yield future.result()
        except distributed.KilledWorker:
            suspects.append(member)
        except distributed.CancelledError as error:
            raise DeviceError("The scheduler was lost. Run the same command to go on.") from error
        future.release()  # or Dask would compute it again when its worker is lost
    # Dask blames a death on every slide that the worker held, so each is tried alone.
    for member in suspects:
        if len(members) == 1:
            yield failure(
                member, DeviceError("Every worker that took this slide died. Stain it alone, to see why.")
            )
        else:
            yield from _records(client, futures, [member], brief)


def _call_off(client: distributed.Client, futures: Futures, brief: _Brief) -> None:
    """Workers that are not ours go on living, so they are told to stop and to free their GPU."""
    with suppress(OSError, RuntimeError):
        client.cancel(list(futures))
        client.run(_dismiss, brief)


@contextmanager
def local_cluster(workers: int) -> Iterator[distributed.LocalCluster]:
    """On loopback alone, and with keys of its own: other users of the machine can reach loopback too."""
    before = dict(os.environ)
    try:
        with distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=IN_HAND - 1,
            host=_LOOPBACK,
            security=True,
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster:
            yield cluster
    finally:
        # Dask sets its workers' variables in this process, which would hold later programs to one thread.
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _stain(member: Member, brief: _Brief) -> SlideRecord:
    with _loading:
        station = _stations.get(brief) or _stations.setdefault(brief, _station(brief))
    if brief.run in _dismissed:  # Dask cannot cancel a task that has begun
        _dismiss(brief)
    return station.process(member)


def _dismiss(brief: _Brief) -> None:
    _dismissed.add(brief.run)
    if (station := _stations.pop(brief, None)) is not None:
        station.stop()


def _station(brief: _Brief) -> Station:
    """What goes wrong here is no slide's fault, and ends the run."""
    worker, order = distributed.get_worker(), brief.order
    if brief.version != __version__:
        raise DeviceError(f"The worker {worker.name} has virtstain {__version__}, not {brief.version}.")
    if not order.out.is_dir():
        raise OutputError(f"The worker {worker.name} cannot see {order.out}. Use a shared file system.")
    model = load_model(brief.model)
    if model.card.weights_sha256 != brief.weights_sha256:
        raise ModelError(f"The worker {worker.name} has other weights for {brief.model}.")
    if brief.devices:
        order = replace(order, options=replace(order.options, device=brief.devices[int(worker.name)]))
    return Station(model, order, _PATIENCE)
