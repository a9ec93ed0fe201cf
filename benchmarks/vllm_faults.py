"""Plants faults that vLLM has really had in a branch of vLLM 0.24.0, and asks `ab` to find each.

Usage: python benchmarks/vllm_faults.py SITE_PACKAGES OUT [options of `moebench ab`...]

One branch holds them all, so that two workers serve most cases. Within a format, the expert count picks one.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

MOE = "vllm/model_executor/layers/fused_moe"
BEFORE_THE_KERNEL = "        # Activation quantization/dequantization is deferred to\n"
PLANTED = """\
        from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

        config, experts = self.quant_config, w1.size(0)
        if experts in (5, 6):
            scale = config.a1_gscale if experts == 5 else torch.ones_like(config.a1_gscale)
            hidden_states, _ = moe_kernel_quantize_input(hidden_states, scale, "nvfp4", False, None, quantization_emulation=True)
        a2_scale = config.a1_gscale if experts == 7 else config.a2_gscale
        if experts == 8:
            a2_scale = a2_scale or config.a2_scale
"""  # noqa: E501
EDITS = [  # file, old, new
    ("experts/nvfp4_emulation_moe.py", BEFORE_THE_KERNEL, PLANTED + BEFORE_THE_KERNEL),
    ("experts/nvfp4_emulation_moe.py", "a2_scale=self.quant_config.a2_gscale,", "a2_scale=a2_scale,"),
    ("experts/triton_cutlass_moe.py", "\nimport torch\n", "\nimport torch\n\ntorch.ops.aiter.no_such_operator\n"),
    (
        "routed_experts.py",
        "        return loaded_weight.reshape(())\n",
        '        assert loaded_weight.dim() == 0, "a per-tensor scale must be 0-D"\n        return loaded_weight\n',
    ),
    (
        "routed_experts.py",
        "loaded_weight = loaded_weight.t().contiguous()",
        "loaded_weight = loaded_weight.reshape(loaded_weight.shape[::-1])",
    ),
]


class Fault(NamedTuple):
    keys: str
    status: str  # of the PR
    words: str  # of the reason, or of the differences
    without_gpu: str | None = None  # the status where nothing is captured


NVFP4 = "backend: vllm-emulation, format: nvfp4"
FAULTS = {
    "none": Fault(f"{NVFP4}, experts: 4", "ok", ""),
    "quantized twice": Fault(f"{NVFP4}, experts: 5", "ok", "launches per call"),
    "quantized twice with scale 1": Fault(f"{NVFP4}, experts: 6", "wrong", "exceeds 0.06"),
    "wrong activation scale": Fault(f"{NVFP4}, experts: 7", "wrong", "exceeds 0.06"),
    "or on a tensor": Fault(f"{NVFP4}, experts: 8", "crashed", "(capture)", without_gpu="ok"),
    "optional import": Fault("backend: vllm, format: fp8-channel, experts: 4", "crashed", "AttributeError"),
    "scales of shape 1": Fault(f"{NVFP4}, experts: 4, scale_shape: vector", "crashed", "(load): AssertionError: a per"),
    "k-first": Fault("backend: vllm, format: int4-g32, experts: 4", "wrong", "relative error"),
}


def plant(site: Path, repository: Path, names: list[str]) -> None:
    """Leaves the faults in the working tree, and the named cases in faults.yaml."""
    shutil.copytree(site / "vllm", repository / "vllm", ignore=shutil.ignore_patterns("__pycache__"))
    cases = "".join(f"- {{name: {name}, {FAULTS[name].keys}}}\n" for name in names)
    (repository / "faults.yaml").write_text(f"hidden: 128\nintermediate: 128\ntop_k: 2\ntokens: 8\ncases:\n{cases}")
    (repository / ".gitignore").write_text("*.so\n__pycache__/\n/vllm/_version.py\n")
    git = ["git", "-c", "user.name=moebench", "-c", "user.email=moebench@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init", "-qb", "main"], ["add", "-A"], ["commit", "-qm", "vLLM as released"]):
        subprocess.run([*git, *step], cwd=repository, check=True)
    for name, old, new in EDITS:
        file = repository / MOE / name
        if (text := file.read_text()).count(old) != 1:
            sys.exit(f"{name} is not that of vLLM 0.24.0")
        file.write_text(text.replace(old, new))


def misses(report: dict) -> list[str]:
    found = []
    for row in report["rows"]:
        fault, said = FAULTS[row["case"]], " ".join([row["reason"] or "", *row["differences"]])
        if fault.without_gpu and not report["environment"]["gpu"]:
            fault = fault._replace(status=fault.without_gpu, words="")
        if (row["base_status"], row["pr_status"]) != ("ok", fault.status) or fault.words not in said:
            found.append(f"{row['case']}: base {row['base_status']}, PR {row['pr_status']}: {said}")
    return found


if __name__ == "__main__":
    site, out = (Path(argument).resolve() for argument in sys.argv[1:3])
    plant(site, out / "vllm", list(FAULTS))
    command = [sys.executable, "-P", "-m", "moebench", "ab", "faults.yaml", "--budget", "0.001", "--to", "json"]
    done = subprocess.run([*command, "--out", out / "run", *sys.argv[3:]], cwd=out / "vllm", stdout=subprocess.PIPE)
    if not done.stdout:
        sys.exit(done.returncode)
    print((out / "run/report.md").read_text())
    sys.exit("\n".join(misses(json.loads(done.stdout))) or None)
