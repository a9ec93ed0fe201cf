"""The block that a user pastes into a bug report."""

import re
from collections import Counter
from typing import get_args

from moebench.privacy import scrub
from moebench.report.text import line
from moebench.self_test.checks import Finding, Status
from moebench.self_test.measure import Measurement

_FOLDERS = re.compile(r"(?<![\w>])~?(?:/[^\s/'\"]+)+/")  # an error may name any path, and a file's name is enough


def summary_of(measurement: Measurement, findings: dict[str, Finding]) -> str:
    counts = Counter(finding.status for finding in findings.values())
    tally = ", ".join(f"{counts[status]} {status}" for status in get_args(Status) if counts[status])
    lines = [
        f"moebench {measurement.run.header.moebench} self-test: {tally}",
        *(f"{name:<16}{text}" for name, text in _facts(measurement).items() if text),
        "",
        *(f"{name:<16}{finding.status:<12}{line(finding.text)}" for name, finding in findings.items()),
    ]
    return "\n".join(["```text", *(_FOLDERS.sub("", scrub(each)) for each in lines), "```"])


def _facts(measurement: Measurement) -> dict[str, str | None]:
    header, spin_rate = measurement.run.header, measurement.spin_rate
    environment, roofline = header.environment, header.roofline
    assert environment
    driver = environment.driver and f"driver {environment.driver}"
    versions = {"Python": environment.python, "torch": environment.torch, "Triton": environment.triton}
    facts = {
        "device": ", ".join(filter(None, (environment.device, environment.platform, driver))),
        "host": header.cpu,
        "software": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "cache": f"{environment.cache_bytes / 2**20:g} MiB" if environment.cache_bytes else None,
        "spin": f"{spin_rate / 1e6:,.0f} MHz" if spin_rate else None,
    }
    if roofline and environment.gpu:
        peaks = (f"{flops / 1e12:,.0f} TFLOP/s in {name}" for name, flops in roofline.flops.items())
        facts["peaks"] = ", ".join([f"{roofline.bytes_per_second / 1e12:.2f} TB/s", *peaks])
    return facts
