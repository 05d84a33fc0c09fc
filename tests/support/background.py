"""Writers and readers that go on beside a test."""

import contextlib
import itertools
import threading


@contextlib.contextmanager
def repeating(work, pause):
    """Call `work` with 0, 1, 2 and so on in a thread, until the block ends. It must not fail."""
    done, faults = threading.Event(), []

    def repeat():
        try:
            for turn in itertools.count():
                work(turn)
                if done.wait(pause):
                    return
        except Exception as error:
            faults.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert faults == []
