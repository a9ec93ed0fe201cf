"""A user's function or class, named as FILE.py:NAME or MODULE:NAME."""

import importlib
import importlib.util
import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Builder, Declaration, Layer, Setting, fp8_range
from moebench.errors import suggest
from moebench.formats.facts import FP8_MAX
from moebench.formats.variants import SWIGLU, VARIANTS, is_users, variant_named
from moebench.formats.weights import Experts


def load(variant: str | None) -> Builder:
    source, _, name = (variant or "").rpartition(":")
    kernel = _callable(source, _import(source), name)
    known = _declared_variants(kernel)

    def build(experts: Experts, setting: Setting) -> Layer:
        if known and experts.variant not in known:
            raise NotImplementedError(f"{name} declares the variants {', '.join(known)}, and not {experts.variant}")
        if inspect.isclass(kernel):
            if not experts.block and hasattr(kernel, "forward_block") and "__call__" not in dir(kernel):
                raise NotImplementedError(f"{name} has only forward_block, which needs scope: block")
            return _FromClass(kernel, experts, setting)
        return _FromFunction(kernel, experts, bool(known))

    return build


def load_activation(file: str, name: str) -> Callable[[Tensor, Tensor], Tensor]:
    """A user's `f(gate, up)`, tried once here so that its own fault is not blamed on a kernel.

    All sides run the same file as part of the reference. Imported, it would count as another side's code under test.
    """
    function: Callable[[Tensor, Tensor], Tensor] = _callable(file, SimpleNamespace(**runpy.run_path(file)), name)
    gate = torch.linspace(-4, 4, 6, dtype=torch.float32).view(2, 3)
    result = function(gate.clone(), gate.flip(0))
    if not (isinstance(result, Tensor) and result.shape == gate.shape and result.isfinite().all()):
        raise ValueError(f"the activation {name}(gate, up) must return finite values in the shape of gate")
    return function


def _declared_variants(kernel: object) -> list[str]:
    """An attribute `variants` that names no activation is the kernel's own, such as a table of its tile sizes."""
    value = getattr(kernel, "variants", None)
    names = [str(each) for each in value] if isinstance(value, list | tuple | set | frozenset | dict) else [str(value)]
    declares = any(name.lower() in VARIANTS or is_users(name) for name in names)
    return [variant_named(name).name for name in names] if declares else []


def _callable(source: str, module: object, name: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ImportError(f"{Path(source).name} has no function or class '{name}'. {suggest(name, names)}")
    return found


class _FromFunction(Layer):
    def __init__(self, function: Callable[..., Tensor], experts: Experts, declares: bool) -> None:
        if experts.format.bits != 16:
            raise NotImplementedError(f"a function takes 16-bit weights; for {experts.format.name}, write a class")
        if extras := replace(experts, activation=SWIGLU.activation).extras:
            raise NotImplementedError(f"a function takes no {extras[0]}; set variant: swiglu, or write a class")
        # An engine's function may have a parameter of that name for a value of its own.
        if declares and "activation" in inspect.signature(function).parameters:
            function = partial(function, activation=experts.activation)
        self._function, self._w1, self._w2 = function, experts.w1.data, experts.w2.data

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, topk_weights, topk_ids = arguments
        return self._function(x, self._w1, self._w2, topk_weights, topk_ids)


class _FromClass(Layer):
    def __init__(self, kernel: Callable[[Experts], Any], experts: Experts, setting: Setting) -> None:
        self._kernel = self._call = kernel(experts)
        if experts.block and hasattr(self._kernel, "forward_block"):
            self._call, self.runs_block = self._kernel.forward_block, True
        if not callable(self._call):
            raise TypeError(f"{type(self._kernel).__name__} needs a method __call__(x, topk_weights, topk_ids)")
        if getattr(self._kernel, "quantizes_activations", True) is False and experts.format.activations:
            self.declaration = Declaration("activations stay in 16 bits", None)
        else:
            self.declaration = fp8_range(experts.format, getattr(self._kernel, "fp8_max", FP8_MAX))

    def __call__(self, *arguments: Tensor) -> Tensor:
        output: Tensor = self._call(*arguments)
        return output


def _import(source: str) -> ModuleType:
    """Only a kernel that is not there is a skip. Whatever one raises while importing is a crash."""
    if source.endswith(".py") and not Path(source).is_file():
        raise NotImplementedError(f"{source} was not found in the checkout or beside the scenario")
    try:
        return _import_file(Path(source).absolute()) if source.endswith(".py") else importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise NotImplementedError(f"module '{error.name}' is not installed") from None
        raise
    except NotImplementedError as error:
        raise ImportError(f"importing {Path(source).name} raised NotImplementedError: {error}") from error


def _import_file(file: Path) -> ModuleType:
    """As part of its package if it has one, so that relative imports work. Its neighbours are importable."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if str(root) not in sys.path:  # a file from elsewhere must not bring modules that hide the side's own
        sys.path.insert(0 if root.is_relative_to(Path.cwd()) else len(sys.path), str(root))
    sys.dont_write_bytecode = True  # it may be the user's own folder
    if root != file.parent:
        sys.path.append(str(file.parent))
        importlib.import_module(name.rpartition(".")[0] or name)
    elif "." in name or name in (*sys.stdlib_module_names, "triton", "vllm"):
        name = f"user_{file.stem}"
    if loaded := sys.modules.get(name):
        if Path(getattr(loaded, "__file__", None) or "").resolve() == file.resolve():
            return loaded
        name += "_user"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
