import asyncio
import signal
import threading
from contextlib import closing

import pytest

from runner.concurrency import LoopThread


def test_a_signal_that_another_thread_takes_still_interrupts_and_the_work_is_undone():
    steps = []

    async def work():
        await asyncio.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        try:
            await asyncio.sleep(5)
        except asyncio.CancelledError:
            await asyncio.sleep(0.2)
            steps.append("undone")

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with closing(LoopThread()) as loop, pytest.raises(KeyboardInterrupt):
            loop.run(work())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert steps == ["undone"]
