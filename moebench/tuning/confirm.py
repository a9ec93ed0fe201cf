"""Turns a search's leaders into a table that can be trusted, by paired trials and thorough checks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

from moebench.backends.tuned import Config
from moebench.tuning import paired, strategy
from moebench.tuning.candidates import Candidate, CandidateRunner, Stage
from moebench.tuning.entries import Log, PairedTrial, Survey, Trial
from moebench.tuning.table import TunedTable, edges, entry_at, mends, table_of

FINALISTS = 2
MENDING_ROUNDS = 3


@dataclass(frozen=True)
class Confirmed:
    table: TunedTable
    improved: int  # sizes with new tiles
    checked: int  # sizes between the entries
    mended: int  # of those, the ones that went back to their old tiles


def confirm_winners(runner: CandidateRunner, log: Log, survey: Survey, starts: Mapping[int, Config]) -> Confirmed:
    return _Confirmation(runner, log, survey, starts).until_none_fails()


@dataclass
class _Confirmation:
    runner: CandidateRunner
    log: Log
    survey: Survey
    starts: Mapping[int, Config]

    def until_none_fails(self) -> Confirmed:
        """A failure at one size puts a config out at all, so this goes round until none fails."""
        while True:
            ranked, failures = strategy.standings(self.starts, self.log.trials), len(self.log.failures)
            winners = {size: config for size in self.starts if (config := self._winner(size, ranked[size]))}
            if len(self.log.failures) == failures:
                table, checked, mended = self._check_edges(table_of(self.survey, self.starts, winners))
                if len(self.log.failures) == failures:
                    return Confirmed(table, len(winners), checked, mended)

    def _winner(self, size: int, ranked: list[strategy.Standing]) -> Config | None:
        configs = strategy.finalists(ranked, self.starts[size], FINALISTS)
        if configs and not self._failed(Candidate(size, None)):  # where the old tiles fail, any right ones are better
            turns = self._paired_trial(size, configs, paired.winner_is_open)
            place = paired.winner(turns) if turns else None
            configs = [] if place is None else [configs[place]]
        return configs[0] if configs and self._soak(Candidate(size, configs[0])) else None

    def _check_edges(self, table: TunedTable) -> tuple[TunedTable, int, int]:
        checked, mended = set[int](), 0
        for attempt in range(1, MENDING_ROUNDS + 1):
            sizes = filter(self.runner.holds, edges(self.survey, table, self.starts))
            entries = {size: entry_at(table, size) or {} for size in sizes}
            fresh = [(size, entry) for size, entry in entries.items() if not self.log.paired_trial(size, [entry])]
            candidates = [Candidate(size, config) for size, entry in fresh for config in (None, entry)]
            self.log.add(
                *self.runner.compile([candidate for candidate in candidates if not self._failed(candidate)], math.inf)
            )
            losers = [size for size, entry in entries.items() if not self._is_no_slower(size, entry)]
            additions = [mends(self.survey, table, size, for_good=attempt == MENDING_ROUNDS) for size in losers]
            table = dict(sorted((table | {size: old for added in additions for size, old in added.items()}).items()))
            checked, mended = checked | entries.keys(), mended + len(losers)
        return table, len(checked), mended

    def _is_no_slower(self, size: int, entry: Config) -> bool:
        if turns := self._paired_trial(size, [entry], paired.loss_is_open):
            return not paired.loses(turns)
        return not self._failed(Candidate(size, entry)) and self._soak(Candidate(size, entry))

    def _paired_trial(self, size: int, configs: list[Config], is_open: Callable[[paired.Turns], bool]) -> paired.Turns:
        """Empty if one of them fails."""
        candidates = [Candidate(size, config) for config in (None, *configs)]
        if any(map(self._failed, candidates)):
            return []
        if earlier := self.log.paired_trial(size, configs):
            return earlier.times_us
        turns: list[list[float]] = []
        while is_open(turns):
            turns.append([0.0] * len(candidates))
            for place in range(len(candidates))[:: 1 if len(turns) % 2 else -1]:
                trial = self._run(candidates[place], "duel", strategy.SAMPLES)
                if trial.status != "ok":
                    self.log.add(trial)
                    return []
                turns[-1][place] = median(trial.samples_us)
        self.log.add(PairedTrial(target=self.survey.target, tokens=size, configs=configs, times_us=turns))
        return turns

    def _soak(self, candidate: Candidate) -> bool:
        if not any(trial.stage == "soak" and (trial.tokens, trial.config) == candidate for trial in self.log.trials):
            self.log.add(self._run(candidate, "soak", 0))
        return not self._failed(candidate)

    def _run(self, candidate: Candidate, stage: Stage, samples: int) -> Trial:
        return self.runner.run(candidate, stage, lambda taken: len(taken) < samples)

    def _failed(self, candidate: Candidate) -> bool:
        return any((trial.tokens, trial.config) == candidate for trial in self.log.failures)
