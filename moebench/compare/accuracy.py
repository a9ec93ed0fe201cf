"""The details of the metric `accuracy`: what lm-eval found on each side, compared question by question."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from moebench.common import counted, grouped, some
from moebench.compare.document import Document, Row
from moebench.compare.interval import mean
from moebench.compare.launches import NOT_THE_MODELS, Launches
from moebench.compare.matching import Match, sides_of
from moebench.compare.proportions import Answers, differ, ratio_bounds, share_bounds
from moebench.compare.serving_findings import row_warnings
from moebench.results.accuracy import Score

ACCURACY = "accuracy"
_UNPAIRED = "answers are not paired, which widens the interval: run lm-eval with --log_samples, and keep its files"


def run_keys(side: Launches) -> Row:
    """What an evaluation adds to the row of a run. `accuracy` stays that of the case's prompts, if those are graded."""
    found = []
    for score in side.scores:
        low, high = share_bounds(score.right, score.questions, 0.05)
        row = {"task": score.task, "accuracy": score.accuracy, "low": low, "high": high}
        found.append(row | score.model_dump(include={"measure", "questions", "other_measures"}))
    alone = {"accuracy": found[0]["accuracy"]} if len(found) == 1 and side.mean("accuracy") is None else {}
    return {"scores": found, **alone} if found else {}


def tasks_of(match: Match) -> list[str]:
    """A case whose server failed has said so already, unless both sides have scores all the same."""
    base, pr = sides = sides_of(match)
    if not (base.status == pr.status == "ok" or (base.scores and pr.scores) or None in (base.status, pr.status)):
        return []
    scored = [score.task for side in sides for score in side.scores]
    asked = (side.key("evaluate") for side in sides if base.keys and pr.keys)
    return list(dict.fromkeys(scored or filter(None, asked)))


def accuracy_detail(match: Match, task: str, alpha: float) -> Row:
    """Its `reason` says why the sides could not be compared."""
    sides = dict(zip(("base", "pr"), sides_of(match), strict=True))
    old, new = ([score for score in side.scores if score.task == task] for side in sides.values())
    row: Row = {"case": match.name, "metric": ACCURACY, "name": task}
    row |= {key: mean([score.accuracy for score in own]) if own else None for key, own in (("base", old), ("pr", new))}
    row |= dict.fromkeys(("delta", "low", "high")) | {"verdict": "unresolved", "pairs": 0}
    row |= dict.fromkeys(("measure", "questions", "lost", "gained"))
    row |= {"reason": _obstacle(match, old, new), "notes": []}
    row["labels"] = [label for label in NOT_THE_MODELS if any(label in side.labels() for side in sides.values())]
    if row["reason"]:
        return row
    answers, is_paired = Answers.of(_chances(old), _chances(new)), all(score.answers for score in old + new)
    row |= {"measure": old[0].measure, "questions": answers.questions, "pairs": answers.questions * is_paired}
    row["notes"] = list(_notes(old, new, is_paired))
    if is_paired and len(old) == len(new) == 1:
        row |= {"lost": round(answers.lost), "gained": round(answers.gained)}
    if differ(answers, alpha):
        row["verdict"] = "worse" if answers.lost > answers.gained else "better"
    if (bounds := ratio_bounds(answers, alpha)) is None:
        return row | {"notes": [*row["notes"], "the base has too few right answers for a ratio"]}
    return row | {"delta": row["pr"] / row["base"] - 1, "low": bounds[0] - 1, "high": bounds[1] - 1}


def with_accuracy(document: Document) -> Document:
    """A change in accuracy belongs in the headline. Of lm-eval's own files, there is nothing else to say."""
    details = [detail for detail in document.details if detail["metric"] == ACCURACY]
    verdicts = grouped(details, lambda detail: "not compared" if detail["reason"] else detail["verdict"])
    found = {
        verdict: some(list(dict.fromkeys(detail["name"] for detail in verdicts[verdict])), most=3)
        for verdict in ("worse", "better", "unresolved", "not compared")
        if verdict in verdicts
    }
    text = "Accuracy is " + "; ".join(f"{verdict} on {tasks}" for verdict, tasks in found.items())
    if document.rows and all(row.get("untimed") for row in document.rows):
        scores = [f"{own['accuracy']:.2%} on {own['task']}" for row in document.rows for own in row.get("scores", ())]
        headline = text if document.is_comparison else f"Accuracy is {some(scores, most=3)}"
        return replace(document, headline=headline, warnings=list(row_warnings(document.rows)), notes=[])
    return replace(document, headline=f"{document.headline}. {text}") if details else document


def _obstacle(match: Match, old: Sequence[Score], new: Sequence[Score]) -> str | None:
    lacking = []
    for name, side, scores in zip(("base", "PR"), sides_of(match), (old, new), strict=True):
        if side.evaluation_error:
            lacking.append((name, f"failed: {side.evaluation_error}"))
        elif not scores:
            lacking.append((name, "is not evaluated yet" if side.key("evaluate") and not side.scores else "lacks it"))
    if lacking:
        both = len(lacking) == 2 and lacking[0][1] == lacking[1][1]
        return f"each side {lacking[0][1]}" if both else "; ".join(f"the {name} {text}" for name, text in lacking)
    setups = [score.setup | {"measure": score.measure, "limit": str(score.questions)} for score in (*old, *new)]
    keys = dict.fromkeys(key for setup in setups for key in setup)
    if unlike := [key for key in keys if len({setup[key] for setup in setups if key in setup}) > 1]:
        return f"not the same task: {', '.join(unlike)} differed"
    return match.method.obstacle if len(old) > 1 or len(new) > 1 else None


def _chances(scores: Sequence[Score]) -> list[float]:
    """Of a right answer to each question, over a side's evaluations."""
    marks = [list(map(float, s.answers)) if s.answers else [s.accuracy] * s.questions for s in scores]
    return [mean(question) for question in zip(*marks, strict=True)]


def _notes(old: Sequence[Score], new: Sequence[Score], is_paired: bool) -> Iterator[str]:
    if not is_paired:
        yield _UNPAIRED
    if len(old) > 1 or len(new) > 1:
        yield f"the mean of {counted(len(old), 'evaluation')} of the base, and of {len(new)} of the PR"
    for measure in (name for name in old[0].other_measures if all(name in s.other_measures for s in (*old, *new))):
        before, after = (mean([score.other_measures[measure] for score in side]) for side in (old, new))
        yield f"by {measure}: base {before:.2%}, PR {after:.2%}"
