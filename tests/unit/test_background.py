"""Work in the background stops when it is told to, and gives way to forks without being starved by them."""

import subprocess
import threading
from concurrent.futures import CancelledError

import pytest

from agnostic_data.background import Background, interruptibly, sleep
from agnostic_data.storage.locks import work_lock
from helpers import python_command


def test_cancelling_a_thread_ends_the_request_that_it_waits_for():
    asked, ended = threading.Event(), threading.Event()

    def request():
        asked.set()
        try:
            sleep(60)
        finally:
            ended.set()

    thread = Background("test", lambda: interruptibly(request))
    thread.start()
    assert asked.wait(30)
    thread.cancel()
    assert ended.wait(30)
    with pytest.raises(CancelledError):
        thread.result()


def test_cancelling_a_thread_ends_its_wait_for_a_lock(tmp_path):
    def work():
        with work_lock(str(tmp_path / "job")):
            pass

    with work_lock(str(tmp_path / "job")):
        thread = Background("test", work)
        thread.start()
        thread.cancel()
        assert thread.wait(30)
    with pytest.raises(CancelledError):
        thread.result()


def test_forks_restart_long_work_three_times_and_then_leave_it_alone():
    code = """
import os, queue, threading
from agnostic_data.background import Restartable, sleep

starts, finish, count = queue.SimpleQueue(), threading.Event(), 0

def work():
    global count
    count += 1
    starts.put(count)
    while not finish.is_set():
        sleep()
    return count

def fork():
    if not (child := os.fork()):
        os._exit(thread.is_busy)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

thread = Restartable("test", work)
thread.start()
was_busy = [starts.get(timeout=30) and fork() for _ in range(4)] + [fork()]
finish.set()
print(was_busy, thread.result())
"""
    done = subprocess.run(python_command(code), capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout == "[0, 0, 0, 1, 1] 4\n"
