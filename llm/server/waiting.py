"""Ties work to the client that asked for it, so that the work ends when the client leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from threading import Event
from typing import Any, TypeVar

from starlette.types import Receive

T = TypeVar("T")


async def while_connected(receive: Receive, answer: Coroutine[Any, Any, None]) -> None:
    """Runs `answer`, and cancels it if the client leaves. What is left of the request's body is discarded."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = answering, _ = asyncio.create_task(answer), asyncio.create_task(disconnection())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    await asyncio.wait(tasks)
    if not answering.cancelled():
        answering.result()


async def in_thread(work: Callable[[Event], T], threads: Executor | None = None) -> T:
    """Cancelling this sets the event that `work` is given, and then waits for it to give up what it uses."""
    cancelled = Event()
    result = asyncio.get_running_loop().run_in_executor(threads, work, cancelled)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        cancelled.set()
        with suppress(Exception):
            await result
        raise
