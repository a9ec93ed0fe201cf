"""Keeps cards busy. Threads only wait for them: every event is handled on the caller's thread."""

import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from moebench.errors import InputError, JobError
from moebench.runner.cards.station import RAISED, RETURNED, UNDER_WAY, Card, CardLost, Event, Job, Station

LOST = "lost"
MOST_LOSSES = 2  # of cards, during one case. One may be its machine's own fault
Handlers = Mapping[str, Callable[[Any], None]]  # by the kind of event


class Pool:
    def __init__(self, cards: list[Card], say: Callable[[str], None]) -> None:
        self.cards, self._say = list(cards), say
        self.names: dict[Card, str] = {}
        self.losses: dict[str, list[str]] = {}  # by case, the cards that were lost while it was under way on them
        self._events: queue.Queue[tuple[Card, Event]] = queue.Queue()

    def each(self, jobs: Mapping[Card, Job], drop_failing: bool = False) -> dict[Card, Any]:
        """The results of the cards that were not lost meanwhile. If every card fails, that is an error in any case."""
        if drop_failing:
            results = self.each({card: partial(_attempt, job) for card, job in jobs.items()})
            failed = {card: error for card, error in results.items() if isinstance(error, InputError | JobError)}
            if len(failed) == len(self.cards):
                raise next(iter(failed.values()))
            for card, error in failed.items():
                self.leave_out(card, str(error))
            return {card: result for card, result in results.items() if card not in failed}
        waiting, results = dict(jobs), {}
        self.work(lambda card: waiting.pop(card, None), results.__setitem__)
        return results

    def any(self, job: Job) -> Any:
        while True:
            for result in self.each({self.cards[0]: job}).values():
                return result

    def work(
        self,
        next_job: Callable[[Card], Job | None],
        returned: Callable[[Card, Any], None],
        lost: Callable[[Card], None] = lambda _: None,
        handlers: Handlers | None = None,
    ) -> None:
        """Offers every idle card a job whenever one ends, until all are idle and none gets one."""
        busy: dict[Card, list[str]] = {}  # with the cases that are under way
        every = {"say": self._say, **(handlers or {})}
        while True:
            for card in self.cards:
                if card not in busy and (job := next_job(card)):
                    busy[card] = []
                    threading.Thread(target=self._follow, args=(card, job), daemon=True).start()
            if not busy:
                return
            card, (kind, value) = self._events.get()
            while kind not in (RETURNED, RAISED, LOST):
                if kind == UNDER_WAY:
                    busy[card] = value
                else:
                    every[kind](value)
                card, (kind, value) = self._events.get()
            under_way = busy.pop(card)
            if kind == RAISED:
                raise value
            if kind == LOST:
                self._lose(card, value, under_way)
                lost(card)
            else:
                returned(card, value)

    def one_for_each_host(self) -> list[Card]:
        return list({card.host: card for card in reversed(self.cards)}.values())

    def leave_out(self, card: Card, reason: str) -> None:
        self._say(f"Leaving out {self.names.get(card, 'a card')}: {reason}")
        self._drop(card)

    def has_given_up(self, case: str) -> bool:
        return len(self.losses.get(case, ())) >= MOST_LOSSES

    def giving_up(self, cases: Iterable[str], the_rest: str) -> JobError:
        return JobError(
            f"gave up on what was under way on {MOST_LOSSES} cards when they were lost: {self._losses_during(cases)}. "
            f"A kernel can end its card's process, as by using up the host's memory. {the_rest} "
            "Use --resume to try again."
        )

    def _losses_during(self, cases: Iterable[str]) -> str:
        return "; ".join(f"'{case}' ({', '.join(self.losses[case])})" for case in cases)

    def _drop(self, card: Card) -> None:
        self.cards.remove(card)
        card.close()

    def _lose(self, card: Card, cause: str, under_way: list[str]) -> None:
        self._drop(card)
        name = self.names.get(card, "a card")
        for case in under_way:
            self.losses.setdefault(case, []).append(name)
        if not self.cards:
            suspects = f" Cards were lost during {self._losses_during(self.losses)}." if self.losses else ""
            raise JobError(f"lost {name}, the last card: {cause}.{suspects} Finished records are safe; use --resume.")
        during = f" during {', '.join(map(repr, under_way))}" if under_way else ""
        self._say(f"Lost {name}{during}: {cause}. Its unfinished cases go to the others")

    def _follow(self, card: Card, job: Job) -> None:
        """Nothing of a card is heard after its loss, so no record can arrive twice."""
        try:
            card.start(job)
            while (event := card.receive())[0] not in (RETURNED, RAISED):
                self._events.put((card, event))
        except CardLost as error:
            event = (LOST, str(error))
        except Exception as error:
            event = (RAISED, error)
        self._events.put((card, event))


def _attempt(job: Job, station: Station) -> Any:
    try:
        return job(station)
    except (InputError, JobError) as error:
        return error
