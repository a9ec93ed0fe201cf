"""What a program or a reader can see of moebench. Run under a release, this file writes that release's pins."""

import json
import shutil
import tempfile
from pathlib import Path

from commands import moebench

from moebench.cli import cli
from moebench.scenario.kernel import KernelKeys
from moebench.scenario.serving import ServingKeys

HERE = Path(__file__).parent
FORMS = ("table", "markdown", "json", "csv")
COMMANDS = {
    **{name: ("report", name) for name in ("1-run", "1-ab", "1-serving-run", "1-serving-ab", "1-tune")},
    "mixed-run": ("report", "pr-1"),
    "mixed-ab": ("report", "mixed-ab"),
    "compare-several": ("compare", "base-*", "pr-*", "--strict"),
    "compare-kernels-twice": ("compare", "1-run", "1-run", "--strict"),
    "compare-serving-twice": ("compare", "1-serving-run", "1-serving-run"),
    "compare-unmatched": ("compare", "1-run", "base-1"),
}


def copy_runs(folder):
    for source in (HERE / "runs", HERE.parent / "results" / "frozen"):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    return folder


def output(folder, name, form):
    return moebench(folder, *COMMANDS[name], "--to", form, env={"COLUMNS": "120"})


def parameters():
    def facts(parameter):
        info = parameter.to_info_dict()
        kept = {key: info.get(key) for key in ("opts", "nargs", "multiple", "required", "default", "is_flag")}
        return json.loads(json.dumps(kept | {"type": info["type"]}, default=lambda unset: None))

    return {name: {each.opts[0]: facts(each) for each in command.params} for name, command in cli.commands.items()}


def scenario_keys():
    return {"kernel": list(KernelKeys.model_fields), "serving": list(ServingKeys.model_fields)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        statuses, runs = {}, copy_runs(Path(scratch))
        for name in COMMANDS:
            for form in FORMS:
                done = output(runs, name, form)
                (HERE / "outputs" / f"{name}.{form}").write_text(done.stdout)
                statuses[name] = done.status
    pins = {"parameters": parameters(), "scenario_keys": scenario_keys(), "statuses": statuses}
    (HERE / "interface.json").write_text(json.dumps(pins, indent=1) + "\n")
