"""Large results reuse the memory of those that were freed, and only of those."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import python

from jitquant.passes.backend import turbo_library

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo


def filled(value, count=50_000):
    return OPS.dequantize(torch.full([count], value, dtype=torch.uint8), 1.0, 0)


def test_memory_is_reused_only_after_its_last_view_is_freed():
    view = filled(1)[10:]
    address = view.untyped_storage().data_ptr()
    others = [filled(2) for _ in range(3)]
    assert address not in [other.data_ptr() for other in others] and (view == 1).all()
    del view
    assert filled(3, 49_999).data_ptr() == address


def test_one_thread_may_free_what_another_made():
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(filled, range(200))
        assert all(pool.map(lambda value, y: bool((y == value).all()), range(200), made))


def run(script, **environment):
    opening = "import os, resource, sys, threading, torch; torch.ops.load_library(sys.argv[1])\n"
    opening += "torch.set_num_threads(1); ops = torch.ops.jitquant_turbo\n"
    opening += (
        "def make(count): return ops.dequantize(torch.ones(1, dtype=torch.uint8).expand(count), 1.0, 0)\n"
    )
    return python("-c", opening + script, turbo_library.path(), **environment)


FAULTS_AND_FORKS = """
def faults(count):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    make(count)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

# The system's allocator always unmaps buffers of this size.
faults(10_000_000)
assert faults(10_000_000) < 10

def churn():
    while not done:
        make(10_000)

done, thread = False, threading.Thread(target=churn)
thread.start()
try:
    for _ in range(20):
        if not (child := os.fork()):
            __import__("signal").alarm(60)
            os._exit(int(make(10_000).sum() != 10_000))
        assert os.waitpid(child, 0)[1] == 0
finally:
    done = True
    thread.join()
kept_until_exit = make(10_000)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_repeated_call_faults_in_no_pages_and_a_forked_child_can_call():
    done = run(FAULTS_AND_FORKS)
    assert done.returncode == 0, done.stderr


def test_without_idle_memory_results_are_torchs_own():
    done = run("assert make(50_000).resize_(60_000)[0] == 1", JITQUANT_MAX_IDLE_MB="0")
    assert done.returncode == 0, done.stderr


def test_a_limit_that_is_no_number_is_an_error():
    assert (
        "must be a whole number of megabytes, not '1G'"
        in run("make(50_000)", JITQUANT_MAX_IDLE_MB="1G").stderr
    )
