"""The servers that moebench can start. A new one is one file with `launch` and `TRAITS`, and one line here."""

from importlib import import_module

from moebench.serving.launchers.base import LaunchCommand, Place, ServerSpec, Traits

MODULES = {
    "builtin": "moebench.serving.launchers.builtin",
    "vllm": "moebench.serving.launchers.vllm",
    "sglang": "moebench.serving.launchers.sglang",
    "llama.cpp": "moebench.serving.launchers.llama_cpp",
}
_ANY_COMMAND = "moebench.serving.launchers.command"


def plan_launch(spec: ServerSpec, place: Place) -> LaunchCommand:
    """Raises Unavailable."""
    launch: LaunchCommand = import_module(MODULES.get(spec.server, _ANY_COMMAND)).launch(spec, place)
    return launch


def traits_of(spec: ServerSpec) -> Traits:
    traits: Traits = import_module(MODULES.get(spec.server, _ANY_COMMAND)).TRAITS
    return traits
