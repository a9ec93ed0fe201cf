"""The schema of `run.json` and `records.jsonl`. They hold raw samples; every statistic is derived when read."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from moebench.results import Stored
from moebench.results.accuracy import Evaluation
from moebench.results.serving import Profile, Served
from moebench.specs import Keys, with_defaults

FORMAT_VERSION = 1
Status = Literal["ok", "wrong", "crashed", "timeout", "skipped"]
BASE, PR, ONLY = "base", "pr", "run"  # names of sides; any other side gives a status only
TIMED_SIDES = (BASE, PR, ONLY)
Sample = Mapping[str, float]  # what one turn measured, by metric


def depends_on_cpu(kind: str, keys: Keys) -> bool:
    """Of a case's time. Only a CUDA graph leaves the host out."""
    return kind != "kernel" or keys.get("timing") != "graph"


def shell_line(folder: str | None, words: list[str]) -> str:
    """For a shell at the repository's root."""
    return (f"cd {shlex.quote(folder)} && " if folder else "") + shlex.join(words)


class Roofline(Stored):
    bytes_per_second: float
    flops: dict[str, float]  # per second, by operand type: "16-bit", and "fp8", "int8" or "fp4" as a GPU has them


class Environment(Stored):
    device: str  # the GPU's name, or "CPU"
    gpu: bool
    platform: str | None = None  # "CUDA 13.0" or "ROCm 7.1"
    driver: str | None = None
    python: str
    torch: str
    triton: str | None = None
    cache_bytes: int | None = None  # of the GPU's last-level cache
    threads: int | None = None  # that torch computes with, where there is no GPU


class SideRecord(Stored):
    name: str
    ref: str | None = None  # as typed; None is the working tree
    commit: str | None = None
    commit_date: str | None = None  # the committer's, in ISO 8601
    dirty: bool = False  # the working tree differed from that commit
    tree: str | None = None  # hash of all its files
    native: str | None = None  # hash of its native sources
    interpreter: str | None = None  # hash of the path
    setup: str | None = None  # hash of whatever else a resumed run must share: variables, built files, kernel files
    env: dict[str, str] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)  # keys set for this side alone
    changed_files: list[str] = Field(default_factory=list)  # in git, against the base
    environment: Environment | None = None
    notes: list[str] = Field(default_factory=list)


class CaseRecord(Stored):
    name: str
    kind: str
    sides: dict[str, dict[str, Any]]  # each side's spec
    looks: tuple[int, ...] | None = None  # if they are not its kind's

    @model_validator(mode="after")
    def _fill_in_newer_keys(self) -> Self:
        self.sides = {side: with_defaults(self.kind, keys) for side, keys in self.sides.items()}
        return self


class EarlyLooks(Stored):
    """Looks before a rule's first, at which only a large change settles."""

    pairs: tuple[int, ...]
    share: float = Field(gt=0, lt=1)  # of the rule's alpha
    least_change: float = Field(ge=0)  # a fraction


class Rule(Stored):
    """Fixed before the first sample, which is what lets the intervals hold despite early stopping."""

    margin: float  # a fraction
    looks: tuple[int, ...]  # numbers of pairs at which verdicts are taken
    rows: int
    alpha: float = 0.05
    early: EarlyLooks | None = None


class Header(Stored):
    format_version: int = FORMAT_VERSION
    moebench: str
    created: str
    command: list[str]
    scenarios: dict[str, str]  # name to text
    folder: str | None = None  # where it ran, if below the repository's root
    overrides: list[str] = Field(default_factory=list)  # of --set
    sides: list[SideRecord]
    environment: Environment | None = None  # of the first side
    cpu: str | None = None  # its model, unless a cluster did the measuring
    roofline: Roofline | None = None
    rule: Rule | None = None  # only `ab` has one
    serving_rule: Rule | None = None  # for its serving cases, whose looks count launches; the two share their rows
    cases: list[CaseRecord]

    def rule_of(self, case: CaseRecord) -> Rule | None:
        rule = (self.serving_rule if case.kind == "serving" else None) or self.rule
        return rule.model_copy(update={"looks": case.looks}) if rule and case.looks else rule

    @property
    def is_on_cpu(self) -> bool:
        return self.environment is not None and not self.environment.gpu

    @property
    def shell_line(self) -> str:
        return shell_line(self.folder, self.command)


class Launch(Stored):
    """One kind of GPU launch (on a CPU, of operator), per call."""

    name: str
    count: float
    time_us: float


class Telemetry(Stored):
    """Read after every sample."""

    sm_mhz: tuple[int, int] | None = None  # lowest and highest
    memory_mhz: int | None = None
    temperature_c: int | None = None
    throttled: list[str] = Field(default_factory=list)
    other_processes: int | None = None


class Loaded(Stored):
    """What a process had loaded, beyond its earlier records."""

    files: dict[str, str] = Field(default_factory=dict)  # "origin:path" to a hash of the content
    packages: dict[str, str] = Field(default_factory=dict)  # other installed packages, to their versions


class Outcome(Stored):
    """One side's part of a replicate. Only a case's first replicate holds the fields from `kernel` on."""

    status: Status
    phase: str | None = None
    reason: str | None = None
    log: str | None = None  # the end of the worker's output
    samples_us: list[Annotated[float, Field(gt=0)]] = Field(default_factory=list)  # per call, in the order taken
    error: float | None = None  # relative L2 over all draws, in the worst checked replay
    checked_calls: int = 0
    autotuned: dict[str, str] = Field(default_factory=dict)  # Triton kernel to the config that its autotuner chose
    stages_us: dict[str, float] = Field(default_factory=dict)  # per call, from one profiled replay
    serving: Served | None = None  # of a serving case

    kernel: str | None = None
    tuned_file: str | None = None
    config: dict[str, Any] | None = None
    declared: str | None = None
    notes: list[str] = Field(default_factory=list)
    inputs: str | None = None  # a fingerprint of the weights and draws
    outputs: str | None = None  # a hash of what it returned for those
    draws: int | None = None
    weight_copies: int | None = None
    active_experts: float | None = None  # mean over draws
    bytes_moved: float | None = None
    flops: float | None = None
    quantizes_activations: bool = False
    peak_memory_bytes: int | None = None
    launches: list[Launch] = Field(default_factory=list)
    stage_order: list[str] = Field(default_factory=list)  # in one call; a stage may come twice
    loaded: Loaded | None = None


class Record(Stored):
    """One replicate of one case, on all sides: a line of `records.jsonl`.

    Servers are profiled after all their cases, so a replicate's profiles follow in a record without `sides`.
    A side's evaluation is such a record too. It comes before the case's others, and is part of no replicate.
    """

    case: str
    replicate: int
    sides: dict[str, Outcome]
    profiles: dict[str, Profile] = Field(default_factory=dict)  # by side
    evaluations: dict[str, Evaluation] = Field(default_factory=dict)  # by side
    card: str | None = None  # a hash that tells GPUs apart
    telemetry: Telemetry | None = None
    seconds: float = 0.0  # of wall time, shared out among the replicates that were measured together
    start_seconds: float = 0.0  # likewise, of starting their sessions; those serve other cases too
    retry: bool = False  # it takes the place of this replicate's earlier records, which timed out

    @property
    def only_timed_out(self) -> bool:
        return {outcome.status for outcome in self.sides.values()} - {"ok", "skipped"} == {"timeout"}


def without_retried(records: list[Record]) -> list[Record]:
    """Of one case."""
    last = {record.replicate: place for place, record in enumerate(records) if record.retry}
    return [own for place, own in enumerate(records) if own.evaluations or place >= last.get(own.replicate, 0)]
