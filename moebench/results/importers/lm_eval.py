"""lm-eval's `results_DATE.json`, with the `samples_TASK_DATE.jsonl` that `--log_samples` puts beside it."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from moebench.common import grouped, some
from moebench.files import json_values, read_text
from moebench.results.accuracy import Score
from moebench.results.importers.base import Imported, ImpossibleValue, Object, count
from moebench.results.importers.settings import Settings
from moebench.results.serving import Summary

_DATE = re.compile(r"_\d{4}-\d\d-\d\dT[\d.-]+(?=\.json$)")
_OF_A_TASK = (
    *("dataset_path", "dataset_name", "test_split", "num_fewshot", "output_type"),
    *("generation_kwargs", "repeats", "filter_list", "metric_list"),
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in the name of a task's own function
_ROUNDING = 1e-6
_LARGEST_SAMPLES_MIB = 4096


def recognises(content: Object) -> bool:
    return {"results", "configs", "versions"} <= content.keys() or _is_sample(content)


def read(objects: list[Object], path: Path) -> Iterator[Imported]:
    if _is_sample(objects[0]):
        raise ValueError("it holds only samples. Give the results_*.json beside it, and its samples are read too")
    if len(objects) > 1:
        raise ValueError("it holds several runs. Keep each in a file of its own")
    content, config = objects[0], objects[0].get("config") or {}
    if "n-samples" not in content:
        raise ValueError("it does not count its questions (n-samples). Use lm-eval 0.4.3 or later")
    scores = {name: _score(content, name, path) for name in _top_tasks(content)}
    ungraded = [name for name, score in scores.items() if score is None]
    if len(ungraded) == len(scores):
        raise ValueError(f"no task ({some(ungraded)}) marks each answer right or wrong. Use one that does, like gsm8k")
    warnings = [f"left out, since answers are not marked right or wrong: {some(ungraded)}"] if ungraded else []
    arguments = config.get("model_args") or {}
    if isinstance(arguments, str):
        arguments = dict(pair.strip().partition("=")[::2] for pair in arguments.split(",") if pair.strip())
    setup = {"backend": config.get("model"), "model_args": arguments, "batch_size": config.get("batch_size")}
    settings = Settings.of(setup, ignored=r"^model_args\.(model|pretrained|header)\b", workload="^$", setup="")
    found = tuple(filter(None, scores.values()))
    yield Imported(Summary(warnings=warnings), content.get("model_name"), settings=settings, scores=found)


def _is_sample(content: Object) -> bool:
    return {"doc_id", "filtered_resps"} <= content.keys()


def _top_tasks(content: Object) -> list[str]:
    groups = content.get("group_subtasks") or {}
    members = {name for names in groups.values() for name in names}
    return [name for name in dict.fromkeys([*content["results"], *groups]) if name not in members]


def _tasks_in(content: Object, name: str) -> list[str]:
    members = (content.get("group_subtasks") or {}).get(name)
    return sorted({task for member in members for task in _tasks_in(content, member)}) if members else [name]


def _score(content: Object, name: str, path: Path) -> Score | None:
    """A group counts each of its questions once."""
    found = [_task_score(content, task, path) for task in _tasks_in(content, name)]
    parts = [part for part in found if part]
    if len(parts) < len(found):
        return None
    answers = [part.answers for part in parts if part.answers]
    shared = [key for key in parts[0].setup if all(key in part.setup for part in parts)]
    return Score(
        task=name,
        measure=" and ".join(dict.fromkeys(part.measure for part in parts)),
        questions=sum(part.questions for part in parts),
        right=sum(part.right for part in parts),
        answers="".join(answers) if len(answers) == len(parts) else None,
        other_measures=parts[0].other_measures if len(parts) == 1 else {},
        setup={key: _hash([part.setup[key] for part in parts]) for key in shared},
    )


def _task_score(content: Object, task: str, path: Path) -> Score | None:
    """By the first of its measures that marks each answer right or wrong."""
    config = content["configs"][task]
    questions = count(content["results"][task], "sample_len", count(content["n-samples"][task], "effective"))
    if not questions:
        raise ImpossibleValue(f"n-samples of {task}", questions, "a number of questions")
    samples = _samples(content, task, path)
    marks: dict[str, tuple[float, list[Object] | None]] = {}
    for measure, accuracy in _means(content, task).items():
        own = _samples_of(measure, samples, config)
        if own is None and _is_share(content["results"][task], measure, questions):
            marks[measure] = accuracy, None
        elif own is not None:
            values = [sample.get(measure.partition(",")[0]) for sample in own]
            if len(own) != questions:
                raise ValueError(_unlike_samples(task, f"{len(own):,} questions, and not {questions:,}"))
            if all(value in (0, 1) for value in values):
                if abs(values.count(1) / questions - accuracy) > _ROUNDING:
                    raise ValueError(_unlike_samples(task, f"another {measure} than {accuracy:g}"))
                marks[measure] = accuracy, own
    if not marks:
        return None
    (measure, (accuracy, own)), *others = marks.items()
    setup = {key: config.get(key) for key in _OF_A_TASK} | {"tasks": task, "version": content["versions"].get(task)}
    if own:
        setup["questions"] = [(sample["doc_id"], sample.get("doc_hash"), sample.get("target_hash")) for sample in own]
        setup["prompts"] = [sample.get("prompt_hash") for sample in own]
    setup |= {key: content.get(f"{key}_sha") for key in ("chat_template", "system_instruction")}
    return Score(
        task=task,
        measure=measure,
        questions=questions,
        right=round(accuracy * questions),
        answers="".join(str(int(sample[measure.partition(",")[0]])) for sample in own) if own else None,
        other_measures={name: value for name, (value, _) in others},
        setup={key: _hash(value) for key, value in setup.items()},
    )


def _means(content: Object, task: str) -> dict[str, float]:
    """The measures that are a mean over questions, and of which more is better, in the order of the task's file."""
    config, results = content["configs"][task], content["results"][task]
    metrics = {str(entry["metric"]): entry for entry in config.get("metric_list") or ()}
    filters, rising = _filters(config), (content.get("higher_is_better") or {}).get(task) or {}
    places = {}
    for measure, value in results.items():
        metric, _, filter_name = measure.partition(",")
        if not filter_name or metric.endswith("_stderr") or rising.get(metric) is False:
            continue
        if metrics.get(metric, {}).get("aggregation", "mean") == "mean" and value != "N/A":
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise ImpossibleValue(f"{measure} of {task}", value, "a number")
            places[measure] = [*filters, filter_name].index(filter_name), [*metrics, metric].index(metric), metric
    return {measure: results[measure] for measure in sorted(places, key=places.__getitem__)}


def _filters(config: Object) -> list[str]:
    return [entry["name"] for entry in config.get("filter_list") or ()] or ["none"]


def _is_share(results: Object, measure: str, questions: int) -> bool:
    """Without samples: whether the mean and its standard error are those of marks that are all 0 or 1."""
    share, error = results[measure], results.get(measure.replace(",", "_stderr,", 1))
    if not 0 <= share <= 1 or abs(share - round(share * questions) / questions) > _ROUNDING:
        return False
    expected = math.sqrt(share * (1 - share) / max(1, questions - 1))
    return not isinstance(error, float) or math.isclose(error, expected, abs_tol=_ROUNDING)


def _samples(content: Object, task: str, path: Path) -> list[Object] | None:
    """Found by the date in the file's name. A file that was renamed must be the only result in its folder."""
    if date := _DATE.search(path.name):
        ending = re.escape(date[0])
    elif len(list(path.parent.glob("*.json"))) == 1:
        ending = r"(_\d{4}-[\dT.-]+)?"
    else:
        return None
    name = re.compile(rf"samples_{re.escape(task)}{ending}\.jsonl")
    files = [file for file in path.parent.glob("samples_*.jsonl") if name.fullmatch(file.name)]
    if len(files) != 1:
        return None
    return [sample for _, sample in json_values(files[0], read_text(files[0], _LARGEST_SAMPLES_MIB))]


def _samples_of(measure: str, samples: list[Object] | None, config: Object) -> list[Object] | None:
    """Each filter has a line for each question. Old versions do not name it, but keep the filters' order."""
    if samples is None:
        return None
    name, by_question = measure.partition(",")[2], grouped(samples, lambda sample: sample["doc_id"])
    named = (zip_longest(by_question[number], _filters(config)) for number in sorted(by_question))
    return [
        sample for lines in named for sample, in_order in lines if sample and sample.get("filter", in_order) == name
    ]


def _unlike_samples(task: str, what: str) -> str:
    return f"the samples of {task} beside it give {what}. Restore them, or move them away to compare without pairs"


def _hash(value: Any) -> str:
    return hashlib.sha256(_ADDRESS.sub("", json.dumps(value, sort_keys=True)).encode()).hexdigest()[:8]
