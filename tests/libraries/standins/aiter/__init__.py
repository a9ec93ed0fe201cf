"""AITER's MoE layer on a CPU, with the layouts and the arithmetic that its source describes."""

from enum import Enum
from types import SimpleNamespace

import torch

ActivationType = Enum("ActivationType", "Silu Gelu Swiglu Situv2")
QuantType = Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128")
dtypes = SimpleNamespace(fp8=torch.float8_e4m3fnuz, fp4x2=torch.float4_e2m1fn_x2, fp8_e8m0=torch.float8_e8m0fnu)
