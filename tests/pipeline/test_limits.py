"""Steps share a machine's cores and memory."""

import threading

import pytest

from project import wait_until
from pteline.cache.slots import Slots


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ((False, 4), (False, 6), True),
        ((False, 4), (False, 7), False),
        ((False, 11), (False, 1), False),  # one that can never fit still runs, alone
        ((True, 1), (False, 1), False),
        ((False, 1), (True, 1), False),
    ],
)
def test_a_step_waits_until_there_are_cores_and_memory_for_it(first, second, together):
    slots, began = Slots(cores=4, memory_bytes=10), threading.Event()

    def other():
        with slots.take(*second):
            began.set()

    with slots.take(*first):
        threading.Thread(target=other).start()
        assert began.wait(60 if together else 0.2) == together
    wait_until(began.is_set, 60)


def test_plan_counts_as_many_shards_at_once_as_jobs_and_the_limit_allow(project):
    def peak(*flags):
        return project.plan(*flags)["peak_memory_bytes"]

    alone, both = peak("--jobs", 1), peak("--jobs", 2)
    assert alone < both == peak("--jobs", 8)
    assert peak("--jobs", 2, "--max-memory", both - 1) == alone
