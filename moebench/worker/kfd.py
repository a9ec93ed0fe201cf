"""What AMD's kernel driver says of a GPU, and torch does not."""

from contextlib import suppress
from pathlib import Path

NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def level_3_bytes(domain: int, bus: int, device: int) -> int | None:
    """The Infinity Cache of the GPU at this PCI address. None if the driver reports none."""
    for node in NODES.glob("*"):
        facts = _properties(node)
        location = facts.get("location_id", 0) >> 3  # without the PCI function, or the number of a partition
        if facts.get("simd_count") and (facts.get("domain"), location) == (domain, bus << 5 | device):
            caches = map(_properties, node.glob("caches/*"))
            return max((1024 * cache.get("size", 0) for cache in caches if cache.get("level") == 3), default=None)
    return None


def _properties(folder: Path) -> dict[str, int]:
    with suppress(OSError):  # a container may not read the nodes of other GPUs
        lines = (line.partition(" ") for line in (folder / "properties").read_text().splitlines())
        return {name: int(value) for name, _, value in lines if value.isdigit()}
    return {}
