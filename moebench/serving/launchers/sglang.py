"""SGLang's server, from whichever SGLang the side's interpreter finds first."""

from moebench.serving.launchers.base import HOST, LaunchCommand, Place, ServerSpec, Traits
from moebench.specs import Speculation

_ALGORITHMS = {"eagle3": "EAGLE3", "mtp": "NEXTN", "draft": "STANDALONE", "ngram": "NGRAM"}
_SIZED_BY_USER = ("--mem-fraction-static", "--max-total-tokens", "--config", "--quantization", "--dtype", "--tp")
TRAITS = Traits(
    3e9, 8e9, _SIZED_BY_USER, "--context-length", ("/release_memory_occupation", "/resume_memory_occupation")
)


def launch(spec: ServerSpec, place: Place) -> LaunchCommand:
    program, speculation = place.package("sglang"), spec.speculation
    command = [place.python, "-m", "sglang.launch_server", "--model-path", str(spec.model)]
    command += ["--host", HOST, "--port", str(place.port), "--random-seed", "0", "--enable-cache-report"]
    command += ["--sampling-defaults", "openai"]  # else the checkpoint's own top-k and penalties apply
    command += [] if spec.prefix_cache else ["--disable-radix-cache"]
    command += ["--load-format", "dummy"] if spec.dummy else []
    command += _speculative_flags(speculation) if speculation else []
    command += ["--tp-size", str(spec.tp)] if spec.tp > 1 else []
    command += ["--enable-memory-saver", "--enable-weights-cpu-backup"] if place.sleeps else []
    if limits := place.limits:
        # The fraction is of what was free at its start, and only bounds the cache. An idle scheduler would spin.
        command += ["--max-total-tokens", str(limits.kv_tokens), "--mem-fraction-static", "0.99", "--sleep-on-idle"]
        command += ["--context-length", str(limits.context), "--max-running-requests", str(max(2, limits.requests))]
    variables = (
        {"SGLANG_SIMULATE_ACC_LEN": str(speculation.acceptance)} if speculation and speculation.acceptance else {}
    )
    fields = {"return_spec_tokens_details": True} if speculation else {}
    profile = {"output_dir": str(place.profile_folder), "activities": ["GPU"], "with_stack": False}
    words, profiled = [*command, *spec.arguments], profile if place.profile_folder else None
    return LaunchCommand(words, program, variables, fields, ("sglang",), profiled)


def _speculative_flags(speculation: Speculation) -> list[str]:
    """A chain of drafts, as on the other servers. SGLang's count of draft tokens includes the last accepted one."""
    options = {"algorithm": _ALGORITHMS[speculation.method], "num-draft-tokens": str(speculation.tokens + 1)}
    if speculation.method == "ngram":
        options["ngram-max-bfs-breadth"] = "1"
    else:
        options |= {"num-steps": str(speculation.tokens), "eagle-topk": "1"}
    if speculation.model:
        options["draft-model-path"] = speculation.model
    return [word for name, value in options.items() for word in (f"--speculative-{name}", value)]
