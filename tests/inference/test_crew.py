import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import torch

from virtstain.inference.crew import Crew


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture(autouse=True)
def _four_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def shares(count, meanwhile=lambda: None):
    """The threads of so many jobs, while all of them are running."""
    everyone = threading.Barrier(count, timeout=60)

    def job(number, pace):
        everyone.wait()
        pace()
        everyone.wait()
        if number == 0:
            meanwhile()
        return torch.get_num_threads()

    with Crew().working(job, range(count)) as results:
        return list(results)


def test_jobs_share_the_cores_and_leave_torch_as_it_was():
    assert [shares(count) for count in (1, 2, 4)] == [[4], [2, 2], [1, 1, 1, 1]]
    assert on_a_new_thread(torch.get_num_threads) == 4


def test_a_run_that_starts_during_another_gets_all_the_cores():
    seen = []
    shares(4, lambda: seen.extend(on_a_new_thread(lambda: shares(1))))
    assert seen == [4]


def test_dismissing_stops_a_job_at_its_next_step():
    crew = Crew()

    def job(_, pace):
        crew.dismiss()
        pace()

    with pytest.raises(CancelledError), crew.working(job, [0]) as results:
        next(results)
