import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from commands import Done, wait_for

from moebench.cli import cli
from moebench.host.process import ManagedProcess, free_port

PACED = Path(__file__).with_name("paced_server.py")


class Desk:
    """A user's folder, with a copy of the paced server in it."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        shutil.copy(PACED, folder)

    def server(self, flags=""):
        return f"{{python}} -S paced_server.py --port {{port}} --journal {self.folder}/journal {flags}".strip()

    def scenario(self, text="", flags="", server=None):
        head = f"kind: serving\nserver: {json.dumps(server or self.server(flags))}\n"
        defaults = [
            f"{key}: {n}\n" for key, n in (("output_tokens", 4), ("requests", 3)) if f"\n{key}" not in f"\n{text}"
        ]
        (self.folder / "s.yaml").write_text(head + "".join(defaults) + text)
        return "s.yaml"

    def url(self, *flags):
        port = free_port()
        command = [sys.executable, "-S", str(PACED), "--port", str(port), "--journal", f"{self.folder}/journal", *flags]
        self.started.append(server := ManagedProcess(command, self.folder, {}))
        wait_for(lambda: "listening" in server.log_tail())
        return f"http://127.0.0.1:{port}"

    def moebench(self, *arguments, to="json"):
        """In this process, which saves each test the imports."""
        result = CliRunner().invoke(cli, [*map(str, arguments), "--to", to], catch_exceptions=False)
        return Done(result.exit_code, result.stdout, result.stderr)

    def journal(self, key):
        file = self.folder / "journal"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [entry for entry in map(json.loads, lines) if key in entry]

    def stored_text(self, out):
        return "".join(f.read_text() for f in (self.folder / out).iterdir() if f.suffix not in (".png", ".svg"))


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MOEBENCH_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield (made := Desk(tmp_path))
    for server in made.started:
        server.stop()


@pytest.fixture(scope="session")
def captures(shared_data):
    return shared_data / "serving"
