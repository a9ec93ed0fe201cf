"""Runs lm-eval in a process of its own, which is given a `Job` as JSON. It needs nothing else of moebench."""

import json
import logging
import os
import re
import sys
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

PROGRESS, FACTS = "progress.txt", "facts.json"  # in the job's folder, beside lm-eval's own files
_OLDEST = (0, 4, 12)
_DEFAULT_REPLY_TOKENS = 256  # lm-eval's
_ONLY_GENERATION = (
    "it scores given texts by their likelihood, which never reaches a server's decoding. Choose a task whose "
    "output_type is generate_until, such as gsm8k or mmlu_generative"
)


@dataclass(frozen=True)
class Job:
    task: str  # a name, or the absolute path of a YAML file
    limit: int | None  # of questions in each task
    chat: bool
    url: str | None = None  # without one every reply is empty, which tries the task and measures its prompts
    model: str | None = None
    concurrency: int = 1
    has_stop: bool = True  # the server takes `stop`
    timeout: float = 1200.0


class _Refusals(logging.Handler):
    """lm-eval raises with a request's status, and only logs what the server said."""

    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()).startswith("API request failed"):
            self.last = text.partition(" text: ")[2] or text.partition(" message: ")[2]


def _model(job: Job, folder: Path, facts: dict[str, Any]) -> Any:
    api = import_module("lm_eval.models.openai_completions")

    class Model(api.LocalChatCompletion if job.chat else api.LocalCompletionsAPI):  # type: ignore[misc]
        asked = answered = 0

        def generate_until(self, requests: list[Any], **_: object) -> list[str]:
            for prompt, options, *_images in (request.args for request in requests):
                reply = options.get("max_tokens") or options.get("max_gen_toks") or _DEFAULT_REPLY_TOKENS
                facts["prompt_bytes"] = max(facts.get("prompt_bytes", 0), len(prompt.encode("utf-8")))
                facts["reply_tokens"] = max(facts.get("reply_tokens", 0), reply)
            self.asked = len(requests)
            (folder / PROGRESS).write_text(f"0 of {self.asked:,}")
            replies = super().generate_until(requests) if job.url else [""] * len(requests)
            return [_cut(reply, request.args[1].get("until")) for reply, request in zip(replies, requests, strict=True)]

        def loglikelihood(self, *_: object, **__: object) -> None:
            raise NotImplementedError(_ONLY_GENERATION)

        loglikelihood_rolling = loglikelihood

        def _create_payload(self, *arguments: object, **options: object) -> dict[str, Any]:
            payload = super()._create_payload(*arguments, **options)
            return {key: value for key, value in payload.items() if key != "stop" or job.has_stop}

        def parse_generations(self, outputs: object, **options: object) -> Any:
            self.answered += 1
            (folder / PROGRESS).write_text(f"{self.answered:,} of {self.asked:,}")
            return super().parse_generations(outputs, **options)

    url = f"{job.url}/v1/{'chat/' * job.chat}completions"
    options = {"num_concurrent": job.concurrency, "timeout": job.timeout, "tokenizer_backend": None}
    return Model(base_url=url, model=job.model, **options)


def _cut(reply: str, until: str | list[str] | None) -> str:
    """As a server with `stop` would have."""
    ends = (reply.find(end) for end in ([until] if isinstance(until, str) else until or ()) if end and end in reply)
    return reply[: min(ends, default=None)]


def _evaluate(job: Job, folder: Path, facts: dict[str, Any]) -> None:
    if tuple(map(int, re.findall(r"\d+", version := metadata.version("lm_eval"))[:3])) < _OLDEST:
        raise ImportError(f"lm-eval {version} is older than {'.'.join(map(str, _OLDEST))}")
    evaluator: Any = import_module("lm_eval.evaluator")
    evaluator.add_env_info = lambda results: None  # it imports torch and runs pip, for a text that is not kept
    manager = import_module("lm_eval.tasks").TaskManager(include_defaults=not Path(job.task).is_absolute())
    if not Path(job.task).is_absolute() and job.task not in manager.all_tasks:
        facts["known_tasks"] = manager.all_tasks
        return
    results = evaluator.simple_evaluate(
        model=_model(job, folder, facts),
        tasks=[job.task],
        task_manager=manager,
        limit=job.limit,
        apply_chat_template=job.chat,
        bootstrap_iters=0,
        torch_random_seed=None,
    )
    samples = results.pop("samples")
    tracker = import_module("lm_eval.loggers").EvaluationTracker(output_path=str(folder / "results.json"))
    tracker.save_results_aggregated(results, samples)
    for task, own in samples.items():
        tracker.save_results_samples(task, own)


def main(job: Job, folder: Path) -> None:
    facts: dict[str, Any] = {}
    logging.getLogger("lm_eval.models.api_models").addHandler(refusals := _Refusals())
    try:
        _evaluate(job, folder, facts)
    except Exception as error:  # of lm-eval, of a data set or of a task's own code
        status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
        if status and refusals.last:
            facts["error"] = f"HTTP {status}: {refusals.last.removesuffix('. Retrying...')}"
        else:
            facts["error"] = _ONLY_GENERATION if str(error) == _ONLY_GENERATION else f"{type(error).__name__}: {error}"
    (folder / FACTS).write_text(json.dumps(facts))
    os._exit(0)  # a data set's threads must not keep a server waiting


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), Path(sys.argv[2]))
