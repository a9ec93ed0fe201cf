"""SGLang's server, from whichever SGLang the side's interpreter finds first."""

from moebench.serving.launchers.base import HOST, Launch, Place, ServerSpec, Speculation

_ALGORITHMS = {"eagle3": "EAGLE3", "mtp": "NEXTN", "draft": "STANDALONE", "ngram": "NGRAM"}


def launch(spec: ServerSpec, place: Place) -> Launch:
    program, speculation = place.package("sglang"), spec.speculation
    command = [place.python, "-m", "sglang.launch_server", "--model-path", str(spec.model)]
    command += ["--host", HOST, "--port", str(place.port), "--random-seed", "0", "--enable-cache-report"]
    command += [] if spec.prefix_cache else ["--disable-radix-cache"]
    command += ["--load-format", "dummy"] if spec.dummy else []
    command += _speculative_flags(speculation) if speculation else []
    return Launch(
        [*command, *spec.arguments],
        program,
        {"SGLANG_SIMULATE_ACC_LEN": str(speculation.acceptance)} if speculation and speculation.acceptance else {},
        {"return_spec_tokens_details": True} if speculation else {},
        packages=("sglang",),
    )


def _speculative_flags(speculation: Speculation) -> list[str]:
    """A chain of drafts, as on the other servers. SGLang's count of draft tokens includes the last accepted one."""
    options = {"algorithm": _ALGORITHMS[speculation.method], "num-draft-tokens": str(speculation.tokens + 1)}
    if speculation.method != "ngram":
        options |= {"num-steps": str(speculation.tokens), "eagle-topk": "1"}
    if speculation.model:
        options["draft-model-path"] = speculation.model
    return [word for name, value in options.items() for word in (f"--speculative-{name}", value)]
