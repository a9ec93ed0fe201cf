"""Builds FlashInfer's MoE module for Hopper, with only the types that the `flashinfer` backend runs. It needs no GPU.

    pip install --no-deps --target SITE flashinfer-python==0.6.12 apache-tvm-ffi==0.1.9
    pip install --target SITE einops nvidia-ml-py requests tabulate
    python benchmarks/build_flashinfer.py SITE
    tar -C SITE -cJf ARCHIVES/flashinfer.tar.xz .

It needs ninja and a CUDA toolkit with cuBLAS, cuRAND, NVRTC and the driver's stub. A build that was stopped continues.
The module is copied into SITE. Calling it with any other type ends the process, so use that copy only for moebench.
If the GPU's machine has another Python version, install its apache-tvm-ffi in SITE before you pack.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

# Activations and weights, as the templates spell them. FP8 in blocks has GEMMs of its own.
TYPES = re.compile(
    r"\b(half, half|cutlass::half_t, cutlass::half_t|cutlass::bfloat16_t, cutlass::bfloat16_t"
    r"|__nv_bfloat16, (__nv_bfloat16|__nv_fp8_e4m3|__nv_fp4_e2m1)|__nv_fp8_e4m3, __nv_fp8_e4m3)$"
)
INSTANTIATION = re.compile(r"(?:template class MoeGemmRunner<|template void \w+<|MOE_GEMM\(Sm90, )([\w:]+, [\w:]+)")


def is_needed(source: Path) -> bool:
    """A source that instantiates no GEMM serves every type."""
    types = INSTANTIATION.findall(source.read_text())
    has_gemms = source.name.startswith(("moe_gemm_kernels_", "cutlass_kernel_file_"))
    return not has_gemms or any(map(TYPES.match, types))


def main(site: Path) -> None:
    sys.path.insert(0, str(site))
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    from flashinfer.jit.fused_moe import gen_cutlass_fused_moe_sm90_module

    whole = gen_cutlass_fused_moe_sm90_module()
    if not whole.aot_path.is_relative_to(site):
        sys.exit(f"The module would land in {whole.aot_path}. Install FlashInfer in {site}, without its jit-cache.")
    needed = [source for source in whole.sources if is_needed(source)]
    # With lazy binding, the module loads although the functions of other types are missing.
    module = replace(whole, sources=needed, extra_ldflags=[*whole.extra_ldflags, "-Wl,-z,lazy"])
    print(f"Building {len(needed)} of {len(whole.sources)} sources in {module.build_dir}", flush=True)
    module.write_ninja()
    subprocess.run(["ninja", "-C", module.build_dir, f"-j{len(os.sched_getaffinity(0))}"], check=True)
    module.aot_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(module.jit_library_path, module.aot_path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
