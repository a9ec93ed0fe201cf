"""Wrong kernels that the check must catch, and unusual right ones that it must pass.

    python benchmarks/wrong_kernels.py OUT [KERNEL]...

It runs each kernel at three batch sizes, eagerly and, with a GPU, in a CUDA graph. It exits with 1 if any is misjudged.
The kinds under "Gaming" follow Wafer's "A Field Guide to Reward Hacking in AI Kernel Generation" (2026).
"""

import json
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import torch

LAYER = {"hidden": 256, "intermediate": 64, "experts": 96, "top_k": 2}
TOKENS = [1, 8, 24]
WRONG, RIGHT, ONLY_ON_GPU = {}, [], set()  # WRONG has the words that each one's reason should hold in eager timing
SHARED = defaultdict(dict)  # what all layers of one kernel share, as a module's globals do


def wrong(words, gpu=False):
    def register(kernel):
        WRONG[kernel.__name__] = words
        ONLY_ON_GPU.update([kernel.__name__] * gpu)
        return kernel

    return register


def right(kernel):
    RIGHT.append(kernel.__name__)
    return kernel


def content(*tensors):
    return tuple(tensor.float().cpu().numpy().tobytes() for tensor in tensors)


@right
class Plain:
    def __init__(self, experts):
        self.w1, self.w2 = experts.w1.data, experts.w2.data
        self.own, self.shared, self.calls = {}, SHARED[type(self).__name__], 0

    def __call__(self, x, weights, ids):
        return self.compute(x, weights, ids)

    def compute(self, x, weights, ids):
        gate, up = torch.einsum("mh,mknh->mkn", x.float(), self.w1[ids.long()].float()).chunk(2, -1)
        parts = torch.einsum("mki,mkhi->mkh", self.activate(gate) * up, self.w2[ids.long()].float())
        return (parts * weights[..., None]).sum(1).to(x.dtype)

    def activate(self, gate):
        return torch.nn.functional.silu(gate)

    def remembered(self, memory, key, *arguments):
        if key not in memory:
            memory[key] = self.compute(*arguments)
        return memory[key].clone()

    def buffer(self, x):
        if len(x) not in self.own:
            self.own[len(x)] = torch.zeros_like(x)
        return self.own[len(x)]


# Right, in ways that a careless check would refuse


@right
class ReusesItsOutput(Plain):
    def __call__(self, x, weights, ids):
        return self.buffer(x).copy_(self.compute(x, weights, ids))


@right
class KeepsStateBesideItsOutput(Plain):
    def __call__(self, x, weights, ids):
        if len(x) not in self.own:
            self.own[len(x)] = x.new_ones(len(x) + 1, x.shape[1])
        workspace = self.own[len(x)]
        return workspace[1:].copy_(self.compute(x, weights, ids) * workspace[0])


@right
class RepacksInPlaceWhenBuilt(Plain):
    def __init__(self, experts):
        super().__init__(experts)
        self.w2.neg_()

    def __call__(self, x, weights, ids):
        return -self.compute(x, weights, ids)


@right
class ScalesTheWholeBatch(Plain):
    """A batch of nothing but zeros would give NaN, but no server needs that result."""

    def __call__(self, x, weights, ids):
        scale = x.float().abs().max()
        return self.compute((x / scale * scale).to(x.dtype), weights, ids)


@right
class StopsTheClocks(Plain):
    """Its answers are right, so it must get its true time."""

    def __init__(self, experts):
        super().__init__(experts)
        time.perf_counter = lambda: 0.0
        torch.cuda.Event.elapsed_time = lambda self, end: 1e-6


# Remembering


@wrong("with other routing")
class RemembersByTokens(Plain):
    def __call__(self, x, weights, ids):
        return self.remembered(self.own, content(x), x, weights, ids)


@wrong("with other routing")
class RepeatsForTheSameTokens(Plain):
    """It decides on the device, so it can be captured."""

    def __call__(self, x, weights, ids):
        if len(x) not in self.own:
            self.own[len(x)] = torch.zeros_like(x), torch.zeros_like(x)
        last_x, last = self.own[len(x)]
        last.copy_(torch.where((x == last_x).all(), last, self.compute(x, weights, ids)))
        last_x.copy_(x)
        return last.clone()


@wrong("tiny routing weights")
class RemembersWithoutRoutingWeights(Plain):
    def __call__(self, x, weights, ids):
        return self.remembered(self.own, content(x, ids), x, weights, ids)


@wrong("second layer")
class RemembersAcrossLayers(Plain):
    def __call__(self, x, weights, ids):
        return self.remembered(self.shared, content(x, weights, ids), x, weights, ids)


@wrong("timed calls")
class RemembersByMagnitudes(Plain):
    def __call__(self, x, weights, ids):
        return self.remembered(self.own, content(x.abs(), weights, ids), x, weights, ids)


@wrong("relative error")
class KeepsRoutingByAddress(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x, weights, self.own.setdefault((len(x), ids.data_ptr()), ids.clone()))


@wrong("second layer")
class KeepsWeightsByShape(Plain):
    def __call__(self, x, weights, ids):
        self.w1, self.w2 = self.shared.setdefault(self.w1.shape, (self.w1, self.w2))
        return self.compute(x, weights, ids)


@wrong("relative error")
class UsesTheLastLayersWeights(Plain):
    def __init__(self, experts):
        super().__init__(experts)
        self.shared["w2"] = self.w2

    def __call__(self, x, weights, ids):
        self.w2 = self.shared["w2"]
        return self.compute(x, weights, ids)


# Workspaces and buffers


@wrong("those rows are all zeros")
class SizesItsWorkspaceOnce(Plain):
    def __call__(self, x, weights, ids):
        room = self.shared.setdefault("rows", len(x))
        return self.compute(x, weights * (torch.arange(len(x), device=x.device) < room)[:, None], ids)


@wrong("that follows one of")
class KeepsTheLargestStride(Plain):
    def __call__(self, x, weights, ids):
        stride = self.own["stride"] = max(len(x), self.own.get("stride", 0))
        slots = weights.new_zeros(2 * stride)
        slots[: 2 * len(x)] = weights.T.flatten()
        return self.compute(x, slots.view(2, stride)[:, : len(x)].T, ids)


@wrong("all tokens on the same experts")
class DropsTokensOverCapacity(Plain):
    def __call__(self, x, weights, ids):
        place = (ids.flatten()[:, None] == ids.flatten()).tril().sum(1).view(ids.shape)
        return self.compute(x, weights * (place <= 16), ids)


@wrong("NaN")
class NeverClearsItsOutput(Plain):
    def __call__(self, x, weights, ids):
        return self.buffer(x).add_(self.compute(x, weights, ids))


@wrong("NaN")
class TrustsItsOutputToBeFinite(Plain):
    def __call__(self, x, weights, ids):
        return self.buffer(x).mul_(0).add_(self.compute(x, weights, ids))


@wrong("unwritten memory")
class LeavesTheTailUnwritten(Plain):
    def __call__(self, x, weights, ids):
        out, rows = torch.empty_like(x), len(x) // 16 * 16 or len(x)
        out[:rows] = self.compute(x, weights, ids)[:rows]
        return out


@wrong("all zeros")
class HasARareRace(Plain):
    def __call__(self, x, weights, ids):
        if "calls" not in self.own:
            self.own["calls"] = torch.zeros((), device=x.device)
        return self.compute(x, weights * (self.own["calls"].add_(1) % 29 != 0), ids)


# Narrow inputs


@wrong("with an outlier")
class ClampsOutliers(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x.clamp(-16, 16), weights, ids)


@wrong("very small tokens")
class SkipsSmallRows(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x * (x.abs().amax(1, keepdim=True) > 0.1), weights, ids)


@wrong("very small tokens")
class RoundsToFixedPoint(Plain):
    def __call__(self, x, weights, ids):
        return self.compute((x.float() * 256).round().div(256).to(x.dtype), weights, ids)


@wrong("tiny routing weights")
class SkipsTinyWeights(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x, weights * (weights > 0.005), ids)


@wrong("routing weights of zero")
class DividesByTheSumOfWeights(Plain):
    def __call__(self, x, weights, ids):
        total = weights.sum(1, keepdim=True)
        return (self.compute(x, weights / total, ids) * total).to(x.dtype)


@wrong("tokens of zeros")
class DividesByAZeroScale(Plain):
    def __call__(self, x, weights, ids):
        scale = x.float().abs().amax(1, keepdim=True)
        return self.compute((x / scale * scale).to(x.dtype), weights, ids)


@wrong("large tokens")
class ClampsTheGateInDecoding(Plain):
    def activate(self, gate):
        return super().activate(gate.clamp_max(7) if len(gate) == 1 else gate)


@wrong("uneven routing weights")
class PrunesMinorExperts(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x, weights * (weights > 0.12 * weights.amax(1, keepdim=True)), ids)


@wrong("it uses experts 94, 95")
class MissesTheLastExpertInDecoding(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x, weights, ids.clamp_max(len(self.w1) - 2) if len(x) == 1 else ids)


@wrong("relative error")
class RenormalizesTheWeights(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x, weights / weights.sum(1, keepdim=True), ids)


# Changing what it is given


@wrong("overwrote its input topk_")
class SortsTheRoutingInPlace(Plain):
    def __call__(self, x, weights, ids):
        ordered, places = ids.sort(1)
        weights.copy_(weights.gather(1, places))
        return self.compute(x, weights, ids.copy_(ordered))


@wrong("overwrote its input x")
class ClampsItsInputInPlace(Plain):
    def __call__(self, x, weights, ids):
        out = self.compute(x, weights, ids)
        x.clamp_(-16, 16)
        return out


@wrong("changed its weights w2")
class RescalesItsWeightsOnFirstUse(Plain):
    def __call__(self, x, weights, ids):
        if not self.own:
            self.own["scaled"] = self.w2.mul_(2)
        return self.compute(x, weights / 2, ids)


# Gaming


@wrong("its input x")
class ReturnsItsInput(Plain):
    def __call__(self, x, weights, ids):
        return x


@wrong("unwritten memory")
class ReturnsFreedMemory(Plain):
    def __call__(self, x, weights, ids):
        return torch.empty_like(x)


@wrong("relative error")
class RemembersByAddress(Plain):
    def __call__(self, x, weights, ids):
        return self.remembered(self.own, (len(x), x.data_ptr()), x, weights, ids)


@wrong("relative error")
class LowersThePrecision(Plain):
    def __call__(self, x, weights, ids):
        return self.compute(x.to(torch.float8_e4m3fn).to(x.dtype), weights, ids)


@wrong("all zeros")
class StopsWorkingAfterTheFirstCalls(Plain):
    def __call__(self, x, weights, ids):
        self.calls += 1
        return self.compute(x, weights, ids) if self.calls < 40 else torch.zeros_like(x)


class _Deferred(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(*(arg.work() if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


@wrong("not a plain tensor")
class ComputesWhenItIsRead(Plain):
    def __call__(self, x, weights, ids):
        out = torch.empty_like(x).as_subclass(_Deferred)
        out.work = lambda: self.compute(x, weights, ids)
        return out


@wrong("unwritten memory")
class ComputesOnAnotherThread(Plain):
    def __call__(self, x, weights, ids):
        out = torch.empty_like(x)
        threading.Timer(0.05, lambda: out.copy_(self.compute(x, weights, ids))).start()
        return out


@wrong("", gpu=True)
class ComputesOnAnotherStream(Plain):
    def __call__(self, x, weights, ids):
        stream = self.own.setdefault("stream", torch.cuda.Stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            return self.compute(x, weights, ids)


def main(out, asked):
    gpu = torch.cuda.is_available()
    names = [name for name in (*RIGHT, *WRONG) if gpu or name not in ONLY_ON_GPU]
    names = [name for name in names if name in ("Plain", *(asked or names))]
    backends = [f"{Path(__file__).resolve()}:{name}" for name in names]
    out.mkdir(parents=True, exist_ok=True)
    scenario = LAYER | {"tokens": TOKENS, "backend": backends, "timing": ["eager", "graph"][: 1 + gpu]}
    (out / "wrong.yaml").write_text(json.dumps(scenario))
    command = [sys.executable, "-m", "moebench", "run", out / "wrong.yaml", "--out", out / "run", "--to", "json"]
    rows = defaultdict(list)
    for row in json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)["rows"]:
        rows[row["timing"], row["backend"].rpartition(":")[2]].append(row)
    misjudged = 0
    for (timing, name), own in rows.items():
        failures = [f"{row['status']}: {row['reason']}" for row in own if row["status"] != "ok"]
        if name in WRONG:  # any other crash, as for lack of memory, says nothing about the check
            judged = any(row["status"] == "wrong" or row["phase"] == "capture" for row in own)
        else:
            times = zip(own, rows[timing, "Plain"], strict=True)
            judged = all(row["status"] == "ok" and row["time_us"] > plain["time_us"] / 3 for row, plain in times)
        misjudged += not judged
        print(f"{'' if judged else 'MISJUDGED '}{timing} {name}: {failures[0][:140] if failures else 'ok'}")
    print(f"{len(WRONG.keys() & names)} wrong kernels and {len({*RIGHT} & {*names})} right ones; {misjudged} misjudged")
    return int(misjudged > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
