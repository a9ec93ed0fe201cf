"""What lm-eval found, in a run or in a file of its own. Questions and replies are not kept: they may be private."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from moebench.results import Stored


class Score(Stored):
    """Of one task, or of all questions of a group of tasks."""

    task: str
    measure: str  # as lm-eval names it: "exact_match,strict-match"
    questions: Annotated[int, Field(ge=1)]
    right: Annotated[int, Field(ge=0)]
    answers: Annotated[str, Field(pattern="^[01]+$")] | None = None  # question by question: 1 is right
    other_measures: dict[str, float] = Field(default_factory=dict)
    setup: dict[str, str] = Field(default_factory=dict)  # hashes of what two scores must share to be compared

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        counts = (len(self.answers), self.answers.count("1")) if self.answers else (self.questions, self.right)
        if self.right > self.questions or counts != (self.questions, self.right):
            raise ValueError("its counts do not add up")
        return self

    @property
    def accuracy(self) -> float:
        return self.right / self.questions


class Evaluation(Stored):
    """One run of lm-eval against one side's server."""

    scores: list[Score] = Field(default_factory=list)
    error: str | None = None
