import pytest

from virtstain.threads import Behind, ahead, worker_count


def test_ahead_keeps_order_and_does_not_run_far():
    started = []
    with ahead(lambda n: started.append(n) or n * n, range(100)) as results:
        for n, square in enumerate(results):
            assert square == n * n
            assert len(started) <= n + 1 + worker_count()


def test_behind_commits_what_it_was_given_before_an_interruption():
    committed = []

    def interrupted():
        with Behind(lambda n: -n, committed.append) as behind:
            for n in range(20):
                behind.put(n)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert committed == [-n for n in range(20)]


def test_behind_raises_a_failure_of_the_last_item():
    with pytest.raises(ZeroDivisionError), Behind(lambda n: 1 / n, float) as behind:
        behind.put(0)
