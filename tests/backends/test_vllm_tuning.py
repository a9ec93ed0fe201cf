"""The tuner against the real source of each supported vLLM, on the stand-in for an H200."""

import json
import os
import re
from pathlib import Path

import pytest
from backends import vllm_probes as probes
from backends.vllm_matrix import NEW, OLD
from commands import write
from tuning import forks, planted
from tuning.command import journal, tables, tune
from tuning.surface import spec_of, survey_of

from moebench.tuning.vllm_space import NVIDIA_AXES, K, M, N, VllmSpace

pytestmark = pytest.mark.xdist_group("vllm")
SLOW = pytest.mark.skipif(not os.environ.get("MOEBENCH_TEST_VLLM_MATRIX"), reason="takes a minute")
MARLIN = "vLLM's default kernel for this format is marlin, which never reads this file."
H200 = "device_name=NVIDIA_H200"


@pytest.fixture
def python(workers, version, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server, python = forks.listen(tmp_path_factory.mktemp("forks"))
    serving = workers[version].submit(forks.serve, server, planted.pretend_vllm)
    yield python
    forks.stop(server)
    serving.result()


def tuned(python, scenario, *options):
    write(Path(), {"s.yaml": f"experts: 2\ntop_k: 1\n{scenario}"})
    words = ["s.yaml", "--backend", "vllm-triton", "--python", python, "--looks", "2", "--out", "a", "--to", "json"]
    done = tune(*words, *options)
    assert done.status == 0, done.stderr
    return done


@pytest.mark.parametrize("version", [pytest.param(OLD, marks=SLOW), NEW])
def test_a_search_from_scratch_never_sees_the_file_that_it_is_compared_with(python, monkeypatch):
    name, theirs = f"E=2,N=32,{H200}.json", {M: 16, N: 64, K: 128, "GROUP_SIZE_M": 7, "num_warps": 4, "num_stages": 2}
    monkeypatch.setattr(VllmSpace, "axes", lambda *arguments: {N: (32, 64), "num_stages": (2, 5)})  # few trials
    write(Path(), {f"theirs/{name}": json.dumps({"1": theirs})})
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(Path("theirs").resolve()))
    done = tuned(python, "hidden: 32\nintermediate: 32\ntokens: 1\n", "--from-scratch")
    assert '"GROUP_SIZE_M": 7' not in json.dumps(journal("a"))
    table = tables("a")[name]
    assert (table.pop("triton_version"), table["1"][N], table["1"]["num_stages"]) == (
        done.json["environment"]["triton"],
        32,
        2,
    )
    assert all(entry.keys() >= NVIDIA_AXES.keys() for entry in table.values())
    (row,) = done.rows  # the made-up clock counts what was launched
    assert (row["verdict"], round(row["base"]), round(row["pr"])) == ("faster", 84, 24)
    assert "default kernel" not in done.stderr


@pytest.mark.parametrize("version", [OLD, pytest.param(NEW, marks=SLOW)])
def test_int4_is_tuned_after_a_warning_about_marlin(python, version):
    done = tuned(python, "hidden: 128\nintermediate: 64\nformat: int4-g32\ntokens: 1\n")
    flag = "--quantization moe_wna16" if version == OLD else "--moe-backend triton"
    assert done.stderr.splitlines()[1] == f"{MARLIN} A server needs {flag} to use it."
    assert "never reads this file" in Path("a/report.md").read_text()
    assert tables("a")[f"E=2,N=64,{H200},dtype=int4_w4a16.json"]["1"][N] == (256 if version == OLD else 32)
    assert [row["verdict"] for row in done.rows] == ["faster"]


@pytest.mark.parametrize(
    ("format", "sizes", "ending"),
    [
        ("fp8-block", (2, 128, 128), ",dtype=fp8_w8a8,block_shape=[128,128]"),
        ("fp8-channel", (2, 128, 128), ",dtype=fp8_w8a8"),
        ("int4-g32", (2, 128, 128), ",dtype=int4_w4a16"),
    ],
)
def test_vllm_launches_what_a_table_says(ask, tmp_path, format, sizes, ending):
    """At 16 tokens, where int4 has left the CUDA kernel."""
    name, survey = ask(probes.surveyed, format, sizes)
    assert name == f"E=2,N=128,{H200}{ending}.json"
    space = VllmSpace(spec_of((128, 128, 2, 2)), survey_of(**survey.facts))
    entry = space.fitted(survey.starts[1] | {M: 64, N: 128, K: 256}, 16)
    facts = ask(probes.run_with_table, str(tmp_path), name, {"triton_version": "3", "16": entry}, format, 16, sizes)
    assert facts["wrong"] is None
    assert facts["choice"].tuned_file == str(tmp_path / name)
    assert facts["choice"].config.items() >= entry.items()
    assert ask(probes.surveyed, format, sizes, str(tmp_path))[1].steps == [(1, entry)]


@pytest.mark.usefixtures("workers")
def test_of_vllms_own_entries_for_hopper_only_tiles_of_mere_padding_are_pruned(version):
    folder = Path(os.environ["MOEBENCH_TEST_VLLM"], version, "vllm/model_executor/layers/fused_moe/configs")
    name = r"E=(\d+),N=(\d+),device_name=NVIDIA_H[12]00[^,]*(?:,dtype=(\w+_w\w+))?(,block_shape=\[128,128\])?\.json"
    entries, pruned = 0, []
    for match in filter(None, (re.fullmatch(name, file.name) for file in folder.iterdir())):
        survey = survey_of(dtype=match[3], block=match[4] and [128, 128])
        space = VllmSpace(spec_of((4096, int(match[2]), int(match[1]), 8)), survey)
        for size, entry in json.loads((folder / match[0]).read_text()).items():
            if size != "triton_version":
                entries += 1
                pruned += [] if space.fitted(entry, int(size)) else [entry[M] / int(size)]
    assert len(pruned) < entries / 100
    assert all(rows_per_token >= 4 for rows_per_token in pruned)
