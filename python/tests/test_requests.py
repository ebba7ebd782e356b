"""Requests that are awaited, waited for together, and cancelled."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import infiniccl
import numpy as np
import pytest
from jobs import LIMIT, on_threads

SHORT = 0.2


@pytest.fixture
def comm():
    """A single rank, which sends to itself."""
    with infiniccl.Communicator.world(timeout=LIMIT, device="cpu") as world:
        yield world


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LIMIT))


def start_receive(comm, tag=0):
    output = np.zeros(1, "int64")
    return comm.nonblocking.recv(output, 0, tag=tag), output


def send(comm, value, tag=0):
    comm.send(np.array([value], "int64"), 0, tag=tag)


def test_tasks_await_collectives_and_messages():
    async def main(comm):
        total, message = np.ones(300_000), np.zeros(1, "int64")
        await asyncio.sleep(0.02 * comm.rank)
        await asyncio.gather(
            comm.nonblocking.recv(message, 1 - comm.rank),
            comm.nonblocking.all_reduce(total),
            comm.nonblocking.send(np.array([comm.rank + 7], "int64"), 1 - comm.rank),
        )
        return total.min(), message[0]

    assert on_threads(2, lambda comm: run(main(comm))) == [(2, 8), (2, 7)]


def test_many_awaited_requests_need_no_threads_and_one_descriptor(comm):
    def usage():
        return np.array([len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")])

    async def main():
        requests, outputs = zip(*(start_receive(comm, tag) for tag in range(200)))
        before = usage()
        tasks = [asyncio.ensure_future(request) for request in requests + requests]
        await asyncio.sleep(0.02)
        assert all(usage() - before <= [0, 1]) and not any(task.done() for task in tasks)
        for tag in reversed(range(200)):
            send(comm, tag, tag)
        await asyncio.gather(*tasks)
        assert [output[0] for output in outputs] == list(range(200))
        assert all(usage() <= before)

    run(main())


def test_an_awaited_receive_raises_an_abort_or_its_timeout(comm):
    async def main():
        with pytest.raises(infiniccl.Timeout, match="timed out"):
            await start_receive(comm.split(0).with_timeout(SHORT))[0]
        asyncio.get_running_loop().call_later(0.02, comm.abort)
        with pytest.raises(infiniccl.Aborted):
            await start_receive(comm)[0]

    run(main())


def test_cancelling_a_task_cancels_its_receive_unless_that_is_shielded(comm):
    async def main():
        (cancelled, untouched), (shielded, output) = start_receive(comm), start_receive(comm)
        for awaitable in cancelled, asyncio.shield(shielded):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(awaitable, SHORT)
        send(comm, 7)
        await shielded
        assert (untouched[0], output[0], cancelled.cancel()) == (0, 7, True)
        with pytest.raises(infiniccl.InvalidUsage, match="was cancelled"):
            await cancelled

    run(main())


def test_dropping_a_receive_cancels_it_only_if_it_has_no_output(comm):
    comm.nonblocking.recv(peer=0)
    comm.nonblocking.recv_object(peer=0)
    output = start_receive(comm)[1]
    send(comm, 7)
    send(comm, 8)
    assert (comm.recv(peer=0)[0], output[0]) == (8, 7)


def test_a_task_that_is_cancelled_too_late_gets_its_message_first(comm):
    async def main():
        (request, output), received = start_receive(comm), []

        async def serve():
            await request
            received.append(output[0])
            await asyncio.sleep(LIMIT)

        task = asyncio.ensure_future(serve())
        await asyncio.sleep(0)
        # The loop does not run between the match and the cancellation.
        send(comm, 7)
        infiniccl.wait_any([request], LIMIT)
        task.cancel()
        await asyncio.wait([task])
        assert received == [7] and task.cancelled()

    run(main())


def test_no_message_is_lost_to_a_timeout_of_asyncio(comm):
    def send_all():
        for value in range(100):
            time.sleep(0.001 * (value % 5))
            send(comm, value)

    async def receive():
        request, output = start_receive(comm)
        await request
        return output[0]

    async def main():
        received = []
        while received[-1:] != [99]:
            with contextlib.suppress(asyncio.TimeoutError):
                received.append(await asyncio.wait_for(receive(), 0.001))
        return received

    with ThreadPoolExecutor(1) as threads:
        threads.submit(send_all)
        assert run(main()) == list(range(100))


def test_any_and_all_span_communicators(comm):
    other = comm.split(0)
    (first, _), (second, output) = start_receive(comm), start_receive(other)
    with pytest.raises(infiniccl.Timeout, match="still in flight"):
        infiniccl.wait_any([first, second], 0.01)
    threading.Timer(0.02, send, [other, 7]).start()
    assert (infiniccl.wait_any([first, second]), output[0]) == (1, 7)
    with pytest.raises(infiniccl.Timeout, match="still in flight"):
        infiniccl.wait_all([first, second], 0)
    send(comm, 8)
    assert infiniccl.wait_all(iter([first, second]), LIMIT) == [first.wait(), second.wait()]


@pytest.mark.parametrize("requests", [[], [None], 3])
def test_a_wait_for_any_needs_requests(requests):
    with pytest.raises(infiniccl.InvalidArgument, match="`requests`"):
        infiniccl.wait_any(requests)


def test_another_thread_can_cancel_a_wait_but_only_of_a_receive(comm):
    request, _ = start_receive(comm)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(request.wait)
        time.sleep(0.02)
        assert request.cancel() and "was cancelled" in str(waiting.exception(LIMIT))
    large, output = np.ones(1 << 20), np.zeros(1 << 20)
    sending = comm.nonblocking.send(large, 0)
    assert not sending.cancel()
    with ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(sending.wait) for _ in range(2)]
        time.sleep(0.02)
        comm.recv(output, 0)
        assert not any(wait.exception(LIMIT) for wait in waits) and output.all()


def test_a_signal_ends_a_wait_for_any_and_leaves_the_requests_in_flight(comm):
    def interrupt(*_):
        raise InterruptedError

    request, output = start_receive(comm)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(InterruptedError):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            infiniccl.wait_any([request])
    finally:
        signal.signal(signal.SIGALRM, previous)
    send(comm, 7)
    request.wait()
    assert output[0] == 7
