"""The executor for several cards. They measure; only the controller stores, so nothing is lost or doubled."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from moebench.privacy import scrub, scrub_paths
from moebench.results.records import Environment, Record, Roofline
from moebench.results.store import Run
from moebench.runner.bench import Bench
from moebench.runner.cards.local import variables_set
from moebench.runner.cards.pool import MOST_LOSSES, Pool
from moebench.runner.cards.servers import leave_out_unlike_servers
from moebench.runner.cards.shipment import SharedDisk
from moebench.runner.cards.station import Card, Job, Station
from moebench.runner.grouping import families_of
from moebench.runner.ledger import Ledger, Progress, StoppingRule
from moebench.runner.side import Side
from moebench.scenario.plan import Planned

LEAST_FREE_SHARE = 0.9  # of the emptiest card's memory; below it, a case that fits elsewhere might be skipped
Family = list[Planned]  # cases that stay together on one card
Step = Callable[[Bench, list[Planned], Ledger, Progress], None]


class Spread:
    def __init__(
        self,
        sides: list[Side],
        pool: Pool,
        disk: SharedDisk,
        environments: dict[str, Environment],
        held: ExitStack,
        all_cards: dict[str, str] | None,
    ) -> None:
        """`all_cards` are the variables that show a server every local card; a cluster has none."""
        self.pool, self.disk, self.environments = pool, disk, environments
        self._here, self._all_cards = Bench(sides, held), all_cards

    def prepare(self, cases: list[Planned], say: Callable[[str], None]) -> list[Planned]:
        self.pool.each(
            {card: partial(_prepare, self.disk.cases(card, cases)) for card in self.pool.one_for_each_host()}
        )
        if (served := [case for case in cases if case.kind == "serving"]) and len(self.pool.one_for_each_host()) > 1:
            leave_out_unlike_servers(self.pool, self.disk, served)
        return cases

    def take_turn(self, say: Callable[[str], None]) -> None:
        """In an order that every command keeps, so that no two wait for each other."""
        free: dict[Card, int] = {}
        for card in sorted(self.pool.cards, key=self.pool.names.__getitem__):
            free |= self.pool.each({card: _take_turn})
        most = max(free.values())
        for card in (card for card in free if free[card] < LEAST_FREE_SHARE * most):
            self.pool.leave_out(
                card, f"other work holds its memory ({free[card] / 1e9:.0f} of {most / 1e9:.0f} GB are free)"
            )
        say(f"Measuring on {len(self.pool.cards)} card{'s' * (len(self.pool.cards) > 1)}")

    def roofline(self) -> Roofline | None:
        roofline: Roofline | None = self.pool.any(_roofline)
        return roofline

    def measure(self, cases: list[Planned], ledger: Ledger, progress: Progress) -> None:
        """A case that was under way on a lost card may be the cause, so it waits until it can cost no other case.

        One that is given up gets no record: nothing shows which side, if any, took the cards down.
        """
        self._measure_all(cases, ledger, progress, retrying=False)
        if suspects := [case for case in cases if case.name in self.pool.losses]:
            self._measure_all(suspects, ledger, progress, retrying=True)
        if given_up := [case.name for case in suspects if self.pool.has_given_up(case.name) and _left(case, ledger)]:
            raise self.pool.giving_up(given_up, "The other cases are finished, and `moebench report` shows them.")

    def _measure_all(self, cases: list[Planned], ledger: Ledger, progress: Progress, retrying: bool) -> None:
        kernels, served = ([case for case in cases if case.kind == kind] for kind in ("kernel", "serving"))
        share = partial(self._share_out, ledger, progress, retrying)
        families = [[case] for case in kernels] if retrying else families_of(kernels)
        share(families, Bench.measure_round, lambda: self.pool.cards)
        if not served:
            return
        from moebench.runner.serving import launches_of

        self.pool.each(dict.fromkeys(self.pool.cards, _make_way))
        by_name, started = {case.name: case for case in served}, []
        for group in launches_of(self._here.jobs(served)):
            family = [by_name[name] for name in group]
            if any(job.spec.is_url for jobs in group.values() for job in jobs.values()):
                self._here.serve(family, ledger, progress)  # a node would read the address differently
            else:
                started.append(family)
        # A server's times depend on its host's cores too, so a host runs one at a time.
        share(started, partial(_serve, self._all_cards or {}), self.pool.one_for_each_host)

    def _share_out(
        self,
        ledger: Ledger,
        progress: Progress,
        retrying: bool,
        families: list[Family],
        step: Step,
        takers: Callable[[], list[Card]],
    ) -> None:
        """Shares shrink as the queue does: large ones save starting workers, and small ones end together.

        In a retry a share is one family, so that a second loss points at nothing else.
        """
        too_many_losses = MOST_LOSSES if retrying else 1

        def still_open(some: Iterable[Family]) -> list[Family]:
            trusted = ([c for c in own if len(self.pool.losses.get(c.name, ())) < too_many_losses] for own in some)
            return list(filter(None, ([case for case in family if _left(case, ledger)] for family in trusted)))

        def replan() -> None:
            families = [*waiting, *(family for share in taken.values() for family in share)]
            progress.plan(sum(_left(case, ledger) for family in families for case in family))

        waiting = deque(still_open(families))
        taken: dict[Card, list[Family]] = {}

        def next_job(card: Card) -> Job | None:
            if not waiting or card not in takers():
                return None
            stride, queued = len(waiting if retrying else takers()), list(waiting)
            taken[card] = queued[::stride]
            waiting.clear()
            waiting.extend(family for place, family in enumerate(queued) if place % stride)
            cases = [case for family in taken[card] for case in family]
            header = ledger.run.header.model_copy(update={"cases": []})
            so_far = Run(header, {case.name: list(ledger.records(case.name)) for case in cases})
            return partial(_measure, step, self.disk.cases(card, cases), so_far, ledger.rule, ledger.seconds_left)

        def returned(card: Card, _: object) -> None:
            # A serving job takes every launch that the budget allows, and a kernel job only the next look.
            waiting.extend(family for family in still_open(taken.pop(card)) if family[0].kind == "kernel")
            replan()

        def lost(card: Card) -> None:
            waiting.extendleft(still_open(taken.pop(card)))

        def arrived(record: Record) -> None:
            ledger.keep(_scrubbed(record))
            progress.recorded(record)

        replan()
        self.pool.work(next_job, returned, lost, {"record": arrived, "working_on": progress.working_on})


def _left(case: Planned, ledger: Ledger) -> int:
    """The replicates that it is known to lack."""
    if case.kind == "kernel":
        return len(ledger.missing(case.name))
    from moebench.runner.serving import launches_left

    return launches_left([case.name], ledger)


def _scrubbed(record: Record) -> Record:
    """A node has taken out its own names, but does not know those of this machine."""
    for outcome in record.sides.values():
        outcome.reason, outcome.log = (text and scrub(text) for text in (outcome.reason, outcome.log))
        if outcome.loaded:
            outcome.loaded.files = {scrub(name): content for name, content in outcome.loaded.files.items()}
        outcome.tuned_file = outcome.tuned_file and scrub(outcome.tuned_file)
        outcome.kernel, outcome.declared = (text and scrub_paths(text) for text in (outcome.kernel, outcome.declared))
        outcome.notes = [scrub_paths(note) for note in outcome.notes]
        if served := outcome.serving:
            served.command = [scrub(word) for word in served.command]
            served.program = served.program and scrub(served.program)
            for reply in served.replies:
                reply.error = reply.error and scrub(reply.error)
    return record


def _prepare(cases: list[Planned], station: Station) -> None:
    station.bench.prepare(cases, station.say)


def _take_turn(station: Station) -> int:
    """The GPU's free bytes."""
    station.bench.take_turn(station.say)
    machine = station.bench.machine
    return machine.free_bytes if machine and machine.first.gpu else 0


def _roofline(station: Station) -> Roofline | None:
    return station.bench.roofline()


def _make_way(station: Station) -> None:
    station.bench.clear()


def _serve(variables: dict[str, str], bench: Bench, cases: list[Planned], ledger: Ledger, progress: Progress) -> None:
    with variables_set(variables):  # a kernel case that is retried later must see its own card alone
        bench.serve(cases, ledger, progress)


def _measure(step: Step, cases: list[Planned], run: Run, rule: StoppingRule, seconds: float, station: Station) -> None:
    def store(record: Record) -> None:
        run.add(record)
        station.send(("record", record))

    ledger = Ledger(run, store, rule, seconds)
    ledger.under_way = station.under_way
    step(station.bench, station.bench.prepare(cases, lambda _: None), ledger, station)
