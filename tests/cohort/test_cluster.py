import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from tests.cohort.cohorts import run, slides, statuses
from tests.helpers import load, tissue, worst, write_tiff
from virtstain.cohort.station import Station
from virtstain.errors import DeviceError

distributed = pytest.importorskip("distributed", reason="the cluster extra is not installed")
dask = pytest.importorskip("dask")
psutil = pytest.importorskip("psutil")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def assert_same_outputs(a, b, count, rounding=0):
    assert len(list(a.glob("*.ome.tiff"))) == count
    for path in a.glob("*.ome.tiff"):
        assert worst(load(path), load(b / path.name)) <= rounding


def test_a_killed_workers_slide_resumes_on_the_other(tiny, tmp_path):
    long = write_tiff(tmp_path / "long.tif", np.tile(tissue(2048, 96), (1, 40, 1)))
    given, out = [long, *slides(tmp_path, "a.tif", "b.tif", "c.tif")], tmp_path / "out"
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        cluster = stack.enter_context(
            distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **LOOPBACK)
        )
        flags = "--no-nanny --nthreads 2 --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            *flags.split(),
        ]
        workers = [
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)) for _ in range(2)
        ]
        for worker in workers:
            stack.callback(worker.kill)
        cluster.wait_for_workers(2, timeout=120)
        running = pool.submit(run, given, out, tiny["fixed"], {"scheduler": cluster.scheduler_address})
        while not any(journal.stat().st_size for journal in out.glob("long*/*/journal")):
            assert not running.done(), running.result()
            time.sleep(0.002)
        (holder,) = (
            w for w in workers if any("long.ome" in f.path for f in psutil.Process(w.pid).open_files())
        )
        holder.kill()
        result = running.result(timeout=240)
    assert set(statuses(result).values()) <= {"done", "up-to-date"}
    assert 0 < result.slides[-1].resumed_pixels < 40 * 2048 * 96
    alone = run(given, tmp_path / "alone", tiny["fixed"])
    assert_same_outputs(out, tmp_path / "alone", 4)
    assert [(s.quality, s.areas) for s in result.slides] == [(s.quality, s.areas) for s in alone.slides]


@pytest.mark.parametrize(
    "devices",
    [
        "cpu,cpu",
        pytest.param(
            "all", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
        ),
    ],
)
def test_several_devices_share_the_work_and_listen_on_loopback_only(tiny, tmp_path, devices):
    given, addresses = slides(tmp_path, "a.tif", "b.tif", "c.tif"), []
    (tmp_path / "empty.svs").touch()
    environment = dict(os.environ)

    def look(_):
        processes = psutil.Process(), *psutil.Process().children(recursive=True)
        addresses.extend(c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN")

    result = run(
        [*given, tmp_path / "empty.svs"], tmp_path / "out", tiny["fixed"], progress=look, device=devices
    )
    assert statuses(result) == {"a": "done", "b": "done", "c": "done", "empty": "failed"}
    assert set(addresses) == {"127.0.0.1"}
    assert dict(os.environ) == environment
    run(given, tmp_path / "alone", tiny["fixed"], device=result.slides[0].device)
    assert_same_outputs(tmp_path / "out", tmp_path / "alone", 3, rounding=1)  # the workers have fewer threads


def test_a_scheduler_that_is_not_there_is_named(tiny, tmp_path):
    with socket.socket() as reserved, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(DeviceError, match=f"{address} cannot be reached"):
            run(slides(tmp_path, "a.tif"), tmp_path / "out", tiny["fixed"], {"scheduler": address})


@pytest.fixture
def nearby(monkeypatch):
    """A scheduler and a worker in this process. One death is enough for Dask to give a task up."""
    monkeypatch.setattr("virtstain.cohort.cluster._stations", {})
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=False,
            protocol="tcp",
            scheduler_kwargs={"dashboard": False},
            worker_dashboard_address="127.0.0.1:0",
            **LOOPBACK,
        ) as cluster,
    ):
        yield cluster


def test_only_the_slide_that_kills_its_workers_fails(tiny, tmp_path, nearby, monkeypatch):
    process, tried, died = Station.process, [], threading.Event()
    both_in_hand = threading.Barrier(2, timeout=60)

    def fatal(station, member):
        tried.append(member.name)
        if is_first := tried.count(member.name) == 1:
            both_in_hand.wait()
        if member.name == "bad":
            nearby.sync(nearby.scheduler.remove_worker, distributed.get_worker().address, stimulus_id="died")
            died.set()
            nearby.scale(len(nearby.worker_spec) + 1)
            return None
        return died.wait(60) if is_first else process(station, member)

    monkeypatch.setattr(Station, "process", fatal)
    given, options = slides(tmp_path, "bad.tif", "good.tif"), {"scheduler": nearby.scheduler_address}
    result = run(given, tmp_path / "out", tiny["fixed"], options)
    assert statuses(result) == {"bad": "failed", "good": "done"}
    assert "Every worker that took this slide died" in result.slides[0].error
    assert sorted(tried) == ["bad", "bad", "good", "good"]


def test_a_worker_that_is_still_loading_at_ctrl_c_stains_nothing(tiny, tmp_path, nearby, monkeypatch):
    from virtstain.cohort import cluster

    load_model, loading, interrupted = cluster.load_model, threading.Event(), threading.Event()

    def load_slowly(name):
        loading.set()
        interrupted.wait(60)
        return load_model(name)

    def interrupt(*_, **__):
        assert loading.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "load_model", load_slowly)
    monkeypatch.setattr(distributed, "as_completed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(
            slides(tmp_path, "a.tif"),
            tmp_path / "out",
            tiny["fixed"],
            {"scheduler": nearby.scheduler_address},
        )
    interrupted.set()
    while nearby.workers[0].state.executing_count:
        time.sleep(0.01)
    assert not (tmp_path / "out/a.ome.tiff").exists()
    assert not cluster._stations
