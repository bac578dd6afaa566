"""A deadline ends a call that the server does not answer, and none that this process delays."""

import asyncio
import ctypes
import sys
import threading
import time
from contextlib import contextmanager

import psycopg
import pytest

import dtpg
from dtpg.client.steps import Retries
from dtpg.store.connect import connect, connection_options
from dtpg.store.deadlines import Deadline
from dtpg.store.session import Session
from tests.support.programs import eventually


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@contextmanager
def threads_kept_waiting(seconds):
    """As among `seconds / 0.005` threads that compute, at the cost of no CPU time."""
    is_over, interval = threading.Event(), sys.getswitchinterval()

    def hog():
        while not is_over.is_set():
            hold_the_gil(0.001)

    sys.setswitchinterval(seconds)
    threading.Thread(target=hog).start()
    try:
        yield
    finally:
        is_over.set()
        sys.setswitchinterval(interval)


def test_a_call_that_gets_no_answer_is_cut(url):
    with Session(url, "dtpg", "test", 30) as session:
        session.timeout = 0.1
        with pytest.raises(dtpg.DatabaseUnavailableError):
            session.rows("select pg_sleep(30)")
        assert session.has_timed_out


def test_a_call_outlasts_its_deadline_while_the_gil_is_held(url):
    with connect(url) as connection, Deadline(connection, 0.7):
        hold_the_gil(0.9)
        time.sleep(0.05)  # the deadline's thread gets the GIL first
        assert connection.execute("select 1").fetchone() == (1,)


def test_a_call_outlasts_its_deadline_while_threads_compete_and_connecting_gets_longer(url):
    with connect(url) as connection, threads_kept_waiting(0.2), Deadline(connection, 0.8):
        eventually(lambda: connection_options(url)["connect_timeout"] > 3)
        assert connection.execute("select 1").fetchone() == (1,)


def test_a_call_outlasts_its_deadline_while_its_event_loop_is_blocked(url):
    async def call():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            asyncio.get_running_loop().call_soon(time.sleep, 1.5)
            with Deadline(connection, 1):
                await connection.execute("select pg_sleep(0.01)")
                return await (await connection.execute("select 1")).fetchone()

    assert asyncio.run(call()) == (1,)


def test_a_large_reply_is_read_however_late_the_reader_is(url):
    with Session(url, "dtpg", "test", 30) as session:
        session.timeout = 0.8
        session.send(b"select repeat('x', 20000000)", [])
        time.sleep(0.85)
        assert len(session.receive()) == 20_000_000


def test_a_client_does_not_give_up_because_the_gil_was_held():
    retries = Retries(0.7, None)
    hold_the_gil(0.8)
    assert retries.pause_after(dtpg.DatabaseUnavailableError("No connection was free.")) == 0
