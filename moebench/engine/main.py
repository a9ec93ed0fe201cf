"""The engine's process, which `worker/boot.py` starts. Its flags are written by `serving/launchers/builtin.py`."""

import argparse
import gc
import importlib
import json
import socket
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import torch

from moebench.backends import locate
from moebench.engine.api import Api
from moebench.engine.load import Options, load
from moebench.engine.record import record_routing
from moebench.engine.requests import read_request
from moebench.engine.scheduler import Scheduler
from moebench.engine.text import Text
from moebench.errors import UNSUPPORTED, WRONG_KERNEL, InputError
from moebench.worker.check import WrongResult
from moebench.worker.main import is_refusal
from moebench.worker.provenance import use_own_neighbours, watch_backend
from moebench.worker.traces import write_trace

HOST = "127.0.0.1"


def main(repository: str | None) -> NoReturn:
    """The last line of a failed start tells the runner which status the cases get."""
    torch.set_grad_enabled(False)
    try:
        _run(_parser().parse_args(), repository)
    except InputError as error:
        _end(f"Error: {error}", 2)
    except WrongResult as error:
        _end(f"{WRONG_KERNEL}{error}", 3)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _run(flags: argparse.Namespace, repository: str | None) -> None:
    options = Options(**{field.name: getattr(flags, field.name) for field in fields(Options)})
    listener = None if flags.record else _bound(flags.port)
    text = Text(options.model)
    provenance = watch_backend(options.backend, repository)
    use_own_neighbours(options.backend, repository)
    backend, variant = locate(options.backend)
    try:
        decoder, notes = load(options, importlib.import_module(backend.module).load(variant))
    except NotImplementedError as error:
        if not is_refusal(error):
            raise
        _end(f"{UNSUPPORTED}{str(error) or 'not supported'}", 1)
    scheduler = Scheduler(decoder)
    if listener is None:
        _record(scheduler, text, flags.record, flags.name)
        return
    Api(scheduler, text, flags.name, {"notes": notes, "loaded": provenance.report()}, flags.profile).start(listener)
    gc.freeze()  # or a collection would walk everything that was imported, in the middle of a reply
    print(f"Serving {flags.name} on http://{HOST}:{listener.getsockname()[1]}", *notes, sep="; ", file=sys.stderr)
    while True:
        scheduler.turn()


def _record(scheduler: Scheduler, text: Text, file: Path, name: str) -> None:
    """The bodies of the requests come on stdin."""
    shape, context = scheduler.decoder.model.architecture, scheduler.decoder.context
    requests = [
        read_request(body, "messages" in body, text, shape.vocabulary, context) for body in json.load(sys.stdin)
    ]
    write_trace(file, record_routing(scheduler, requests).numpy(), shape.experts, name)


def _bound(port: int) -> socket.socket:
    """Before the model loads, so that a taken port shows at once. Connections are refused until it is ready."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    return listener


def _parser() -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if not text.isdecimal() or not int(text):
            raise argparse.ArgumentTypeError("give a positive whole number")
        return int(text)

    kinds: dict[str, Any] = {"model": Path, "draft_model": Path, "acceptance": float}
    kinds |= dict.fromkeys(("batch", "context", "draft_tokens"), positive)
    parser = argparse.ArgumentParser(
        "moebench serve", usage="server_args: [--context N] [--batch N]", allow_abbrev=False
    )
    for field in fields(Options):
        flag = f"--{field.name.replace('_', '-')}"
        parser.add_argument(flag, type=kinds.get(field.name, str), default=field.default)
    parser.add_argument("--name")
    parser.add_argument("--port", type=int)
    parser.add_argument("--record", type=Path)
    parser.add_argument("--profile", type=Path)
    return parser


def _end(message: str, status: int) -> NoReturn:
    print(" ".join(message.split()), file=sys.stderr)
    sys.exit(status)
