"""llama.cpp's llama-server: the side's own build if it has one, else the one on its PATH."""

import subprocess
from pathlib import Path

from moebench.serving.launchers.base import HOST, LaunchCommand, Place, ServerSpec, Traits, Unavailable
from moebench.specs import Speculation

_TYPES = {"eagle3": "draft-eagle3", "mtp": "draft-mtp", "draft": "draft-simple", "ngram": "ngram-simple"}
_SYNTHETIC = "--spec-synth-len"  # like `acceptance`, it counts the token that follows the accepted drafts
TRAITS = Traits()


def launch(spec: ServerSpec, place: Place) -> LaunchCommand:
    if spec.dummy:
        raise Unavailable("llama.cpp has no dummy weights")
    if spec.tp > 1:
        raise Unavailable("llama.cpp has no `tp`: choose its --split-mode in server_args")
    program = place.executable("build/bin/llama-server") or place.executable("llama-server")
    if program is None:
        raise Unavailable("llama-server is neither in build/bin nor on the PATH: install it, or give --build")
    command = [program, *_model(str(spec.model), "--model", "--hf-repo")]
    command += ["--host", HOST, "--port", str(place.port), "--seed", "0"]
    command += [] if spec.prefix_cache else ["--no-cache-prompt", "--cache-ram", "0"]
    command += _speculative_flags(spec.speculation) if spec.speculation else []
    if spec.speculation and spec.speculation.acceptance:
        _require_synthetic_acceptance(program, place)
        command += [_SYNTHETIC, str(spec.speculation.acceptance)]
    return LaunchCommand([*command, *spec.arguments], program)


def _require_synthetic_acceptance(program: str, place: Place) -> None:
    """A program that cannot even print its help is left to crash, so that its row shows why."""
    usage = subprocess.run([program, "--help"], cwd=place.root, env=place.variables, capture_output=True, check=False)
    if usage.returncode == 0 and _SYNTHETIC.encode() not in usage.stdout:
        raise Unavailable(f"this llama-server has no {_SYNTHETIC}: update it, or leave out `acceptance`")


def _model(model: str, local: str, on_the_hub: str) -> list[str]:
    return [local if Path(model).is_absolute() else on_the_hub, model]


def _speculative_flags(speculation: Speculation) -> list[str]:
    words, tokens = ["--spec-type", _TYPES[speculation.method]], str(speculation.tokens)
    if speculation.method == "ngram":  # it drafts nothing if asked for fewer tokens than it looks up
        return [*words, "--spec-ngram-simple-size-m", tokens, "--spec-ngram-simple-size-n", str(min(3, int(tokens)))]
    words += _model(speculation.model, "--spec-draft-model", "--spec-draft-hf") if speculation.model else []
    return [*words, "--spec-draft-n-max", tokens]
