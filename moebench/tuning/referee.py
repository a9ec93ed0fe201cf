"""Turns a search's leaders into a table that can be trusted: duels, thorough checks, and the sizes between entries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

from moebench.backends.tuned import Config
from moebench.tuning import duels, strategy
from moebench.tuning.entries import Duel, Log, Survey, Trial
from moebench.tuning.rig import Job, Rig, Stage
from moebench.tuning.table import Table, edges, entry_at, mends, table_of

FINALISTS = 2
MENDING_ROUNDS = 3


@dataclass(frozen=True)
class Ruling:
    table: Table
    improved: int  # sizes with new tiles
    checked: int  # sizes between the entries
    mended: int  # of those, the ones that went back to their old tiles


@dataclass
class Referee:
    rig: Rig
    log: Log
    survey: Survey
    starts: Mapping[int, Config]

    def rule(self) -> Ruling:
        """A failure at one size puts a config out at all, so this goes round until none fails."""
        while True:
            ranked, failures = strategy.standings(self.starts, self.log.trials), len(self.log.failures)
            winners = {size: config for size in self.starts if (config := self._winner(size, ranked[size]))}
            if len(self.log.failures) == failures:
                table, checked, mended = self._check_edges(table_of(self.survey, self.starts, winners))
                if len(self.log.failures) == failures:
                    return Ruling(table, len(winners), checked, mended)

    def _winner(self, size: int, ranked: list[strategy.Standing]) -> Config | None:
        configs = strategy.finalists(ranked, self.starts[size], FINALISTS)
        if configs and not self._failed((size, None)):  # where the old tiles fail, any right ones are better
            turns = self._duel(size, configs, duels.winner_is_open)
            place = duels.winner(turns) if turns else None
            configs = [] if place is None else [configs[place]]
        return configs[0] if configs and self._soak((size, configs[0])) else None

    def _check_edges(self, table: Table) -> tuple[Table, int, int]:
        checked, mended = set[int](), 0
        for attempt in range(1, MENDING_ROUNDS + 1):
            sizes = filter(self.rig.holds, edges(self.survey, table, self.starts))
            entries = {size: entry_at(table, size) or {} for size in sizes}
            fresh = [(size, entry) for size, entry in entries.items() if not self.log.duel(size, [entry])]
            jobs = [job for size, entry in fresh for job in ((size, None), (size, entry))]
            self.log.add(*self.rig.compile([job for job in jobs if not self._failed(job)], math.inf))
            losers = [size for size, entry in entries.items() if not self._holds_its_own(size, entry)]
            additions = [mends(self.survey, table, size, for_good=attempt == MENDING_ROUNDS) for size in losers]
            table = dict(sorted((table | {size: old for added in additions for size, old in added.items()}).items()))
            checked, mended = checked | entries.keys(), mended + len(losers)
        return table, len(checked), mended

    def _holds_its_own(self, size: int, entry: Config) -> bool:
        if turns := self._duel(size, [entry], duels.loss_is_open):
            return not duels.loses(turns)
        return not self._failed((size, entry)) and self._soak((size, entry))

    def _duel(self, size: int, configs: list[Config], is_open: Callable[[duels.Turns], bool]) -> duels.Turns:
        """Empty if one of them fails."""
        jobs: list[Job] = [(size, None), *((size, config) for config in configs)]
        if any(map(self._failed, jobs)):
            return []
        if earlier := self.log.duel(size, configs):
            return earlier.times_us
        turns: list[list[float]] = []
        while is_open(turns):
            turns.append([0.0] * len(jobs))
            for place in range(len(jobs))[:: 1 if len(turns) % 2 else -1]:
                trial = self._run(jobs[place], "duel", strategy.SAMPLES)
                if trial.status != "ok":
                    self.log.add(trial)
                    return []
                turns[-1][place] = median(trial.samples_us)
        self.log.add(Duel(target=self.survey.target, tokens=size, configs=configs, times_us=turns))
        return turns

    def _soak(self, job: Job) -> bool:
        if not any(trial.stage == "soak" and (trial.tokens, trial.config) == job for trial in self.log.trials):
            self.log.add(self._run(job, "soak", 0))
        return not self._failed(job)

    def _run(self, job: Job, stage: Stage, samples: int) -> Trial:
        return self.rig.run(job, stage, lambda taken: len(taken) < samples)

    def _failed(self, job: Job) -> bool:
        return any((trial.tokens, trial.config) == job for trial in self.log.failures)
