"""The thread that runs the models. The web server's thread hands it tickets, and gets their tokens back."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from lmexp.checks import UserError
from lmexp.inference.decoding import Decoding
from lmexp.inference.requests import Generation, Request
from lmexp.serving.errors import ApiError
from lmexp.serving.served import Served
from lmexp.tracking import console

MAX_OPEN = 512  # answers that run or wait
IDLE_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits


class Token(NamedTuple):
    choice: int
    place: int  # in the generation's token_ids
    piece: str
    finish_reason: str | None
    generation: Generation  # it may have grown since


@dataclass(eq=False)
class Ticket:
    """The answers to one HTTP request."""

    served: Served
    requests: Sequence[Request]
    is_cancelled: bool = False
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _events: asyncio.Queue[Token | ApiError] = field(default_factory=asyncio.Queue)

    def __post_init__(self) -> None:
        self.unanswered = len(self.requests)  # only the models' thread lowers it

    def put(self, event: Token | ApiError) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def tokens(self) -> AsyncIterator[Token]:
        unfinished = len(self.requests)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            if event.finish_reason is not None:
                unfinished -= 1
            yield event


class _Worker:
    """One model's running batch, and whose answer each of its sequences is."""

    def __init__(self, served: Served) -> None:
        self.batch = served.engine.new_batch(prefixes=True)
        self.owners: dict[Decoding, tuple[Ticket, int]] = {}

    def __len__(self) -> int:
        return len(self.owners)

    def add(self, ticket: Ticket) -> None:
        for choice, request in enumerate(ticket.requests):
            self.owners[self.batch.add(request)] = ticket, choice

    def step(self) -> None:
        try:
            self._drop_cancelled()
            for sequence, piece in self.batch.step(self._fail_one):
                generation = sequence.generation
                ticket, choice = self.owners[sequence]
                if generation.finish_reason:
                    del self.owners[sequence]
                    ticket.unanswered -= 1
                place = len(generation.token_ids) - 1
                ticket.put(Token(choice, place, piece, generation.finish_reason, generation))
        except Exception as error:  # the caches are in doubt, but the server goes on
            for ticket in {ticket for ticket, _ in self.owners.values()}:
                _fail(ticket, error)
            self.owners.clear()
            self.batch.clear()

    def _fail_one(self, sequence: Decoding, error: Exception) -> None:
        _fail(self.owners.pop(sequence)[0], error)

    def _drop_cancelled(self) -> None:
        for sequence, (ticket, _) in list(self.owners.items()):
            if ticket.is_cancelled:
                del self.owners[sequence]
                self.batch.remove(sequence)


def _fail(ticket: Ticket, error: Exception) -> None:
    reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    console.error(f"{ticket.served.name} failed: {reason}")
    ticket.is_cancelled = True
    ticket.put(ApiError(500, f"The model failed: {reason}"))


class Scheduler:
    def __init__(self, models: Sequence[Served]) -> None:
        self.models = models
        self._workers = {served: _Worker(served) for served in models}
        self._arrived: queue.SimpleQueue[Ticket] = queue.SimpleQueue()
        self._open: set[Ticket] = set()  # only the web server's thread changes it
        self._stopped = threading.Event()

    def submit(self, served: Served, requests: Sequence[Request]) -> Ticket:
        """Each ticket must be released. An answer that only waits for its client to read it takes no place."""
        if len(requests) + sum(ticket.unanswered for ticket in self._open) > MAX_OPEN:
            raise ApiError(
                429, f"The server is full: {MAX_OPEN} answers can run or wait. Try again.", code="queue_full"
            )
        ticket = Ticket(served, requests)
        self._open.add(ticket)
        self._arrived.put(ticket)
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Whatever is left of its answers leaves before the next round."""
        ticket.is_cancelled = True
        self._open.discard(ticket)

    def run(self) -> None:
        """Until `stop`. The models take turns, a round each."""
        while not self._stopped.is_set():
            self._take_arrivals()
            for worker in self._workers.values():
                if len(worker) > 0:
                    worker.step()

    def stop(self) -> None:
        self._stopped.set()

    def end_open_requests(self) -> None:
        for ticket in list(self._open):
            ticket.put(ApiError(503, "The server is stopping."))

    def _take_arrivals(self) -> None:
        with suppress(queue.Empty):
            while True:
                ticket = self._arrived.get(block=not any(self._workers.values()), timeout=IDLE_SECONDS)
                self._workers[ticket.served].add(ticket)
