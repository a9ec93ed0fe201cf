"""An OpenAI-style server of known timing, with faults to plant. It needs only the standard library.

Every token is due at a fixed time after its request arrived, so a late one does not delay the next.
"""

import argparse
import asyncio
import fcntl
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--ttft", type=float, default=5.0, help="ms")
parser.add_argument("--step", type=float, default=12.0, help="ms")
parser.add_argument("--accept", type=int, default=0, help="drafts accepted in each step, counted as vLLM does")
parser.add_argument("--reply", default="", help="the first token's text")
parser.add_argument("--journal", help="a file that gets a line of JSON for the start and for each request")
parser.add_argument("--key")
parser.add_argument("--helper", action="store_true", help="start a process that leaves the session")
parser.add_argument("--strict", action="store_true", help="no token ids, and no fields or paths beyond OpenAI's")
parser.add_argument("--profile", help="a folder for traces, in the form of torch's profiler")
parser.add_argument("--kernels", default=os.environ.get("PACED_KERNELS", "attention=1000,experts=2000"), help="µs")
parser.add_argument("--room", type=int, default=os.environ.get("PACED_ROOM"), help="how many may be awake at once")
faults = ["start", "request", "long", "hang", "third", "short", "cache", "no-usage", "refuse", "stall", "one"]
parser.add_argument("--wrong", default=os.environ.get("PACED_WRONG", ""), help="the sums that it gets wrong")
parser.add_argument("--fault", choices=faults, default=os.environ.get("PACED_FAULT"))
options = parser.parse_args()
counters = {"spec_decode_num_drafts": 1000, "spec_decode_num_accepted_tokens": 0}
held, steps = [], []  # the lock that stands for its memory; the steps of each profiled request
HELPER = "import signal, time; signal.signal(signal.SIGHUP, signal.SIG_IGN); time.sleep(600)"


def journal(**entry):
    if options.journal:
        with open(options.journal, "a") as file:  # noqa: PTH123
            print(json.dumps({"pid": os.getpid(), "step": options.step} | entry), file=file)


def die(message):
    print(f"Traceback (most recent call last):\n  File 'moe.py', line 1\nRuntimeError: {message}", flush=True)
    os._exit(1)


def take_memory():
    for slot in range(options.room or 0):
        with suppress(BlockingIOError):
            file = open(f"{options.journal}.{slot}", "w")  # noqa: PTH123, SIM115
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return held.append(file)
    return die("CUDA out of memory") if options.room is not None else None


def write_trace():
    """The prompt runs each kernel once too, for five times as long."""
    kernels, events, now = [pair.split("=") for pair in options.kernels.split(",")], [], 0.0
    for scale in (scale for count in steps for scale in [5, *[1] * count]):
        for name, us in kernels:
            time = scale * float(us) * (1 + os.getpid() % 7 / 100_000)  # too little to move a change by 0.01%
            events += [{"cat": "kernel", "name": name, "ts": now, "dur": time}, {"cat": "cpu_op", "name": "launch"}]
            now += time + 1
    with open(f"{options.profile}/trace.json", "w") as file:  # noqa: PTH123
        json.dump({"traceEvents": events}, file)


COMMANDS = {
    "/sleep?level=1": held.clear,
    "/wake_up": take_memory,
    "/start_profile": steps.clear,
    "/stop_profile": write_trace,
}


def answer(writer, status, content):
    data = (content if isinstance(content, str) else json.dumps(content)).encode()
    writer.write(b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\n" % status)
    writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))


def event(content):
    data = f"data: {content if isinstance(content, str) else json.dumps(content)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def refusal(body):
    if options.strict and (unknown := {"ignore_eos", "cache_prompt", "cache_salt"} & body.keys()):
        return 422, {"detail": f"Unexpected fields in the request: {unknown}"}
    if options.strict and isinstance(body.get("prompt"), list):
        return 400, {"error": {"message": "prompt must be a string"}}
    if (options.fault == "third" and body["seed"] == 2) or (options.fault == "one" and body["max_tokens"] == 1):
        return 500, {"error": {"message": "no slot is free"}}
    return None


async def solve(writer, body):
    """A request that is not streamed is lm-eval's, and ends with a sum. The reply runs on past its `stop`."""
    prompt = body.get("prompt") or body["messages"][-1]["content"]
    total = sum(map(int, re.findall(r"(\d+) \+ (\d+)", prompt)[-1]))
    if options.fault == "refuse":
        return answer(writer, 400, {"error": {"message": "the prompt exceeds the context"}})
    await asyncio.sleep(600 if options.fault == "stall" else 0)
    text = f" #### {total + (str(total) in options.wrong.split(','))}\n\nQuestion: #### 999"
    return answer(writer, 200, {"choices": [{"index": 0, "text": text, "message": {"content": text}}]})


async def stream(writer, body, arrived):
    prompt = body.get("prompt") or " ".join(str(message["content"]) for message in body["messages"])
    inputs, chat = len(prompt if isinstance(prompt, list) else prompt.split()), "messages" in body
    if options.fault == "request" or (options.fault == "long" and inputs > 100):
        die("CUDA error: an illegal memory access was encountered")
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    if chat:
        writer.write(event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
    tokens, sent, due = body["max_tokens"] - (options.fault == "short"), 0, arrived + options.ttft / 1000
    while sent < tokens:
        await asyncio.sleep(600 if options.fault == "hang" else due - time.perf_counter())
        count = min(tokens - sent, 1 + options.accept) if sent else 1
        if sent:
            counters["spec_decode_num_drafts"] += 1
            counters["spec_decode_num_accepted_tokens"] += count - 1
        else:
            first = time.perf_counter()
        text = " word" * count if sent else options.reply or "word"
        sent, due = sent + count, due + options.step / 1000
        choice = {"delta": {"content": text}} if chat else {"text": text}
        writer.write(event({"choices": [choice | {"finish_reason": "length" if sent == tokens else None}]}))
    steps.append(-(-(tokens - 1) // (1 + options.accept)))
    usage = {"prompt_tokens": inputs, "completion_tokens": tokens}
    usage["prompt_tokens_details"] = {"cached_tokens": inputs - 1 if options.fault == "cache" else 0}
    took = {"ttft_ms": 1000 * (first - arrived), "latency_ms": 1000 * (time.perf_counter() - arrived)}
    closing = {"choices": [], "took": took} | ({} if options.fault == "no-usage" else {"usage": usage})
    writer.write(event(closing) + event("[DONE]") + b"0\r\n\r\n")


async def connection(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            data, path = await reader.readexactly(int(headers.get("content-length", 0))), start.split()[1]
            arrived = time.perf_counter()
            if path == "/metrics" and options.accept and not options.strict:
                answer(writer, 200, "".join(f'vllm:{k}_total{{engine="0"}} {v}.0\n' for k, v in counters.items()))
            elif options.key and path != "/health" and headers.get("authorization") != f"Bearer {options.key}":
                answer(writer, 401, {"error": f"wrong key: {headers.get('authorization')}"})
            elif path in COMMANDS:
                journal(command=path)
                COMMANDS[path]()
                answer(writer, 200, {})
            elif not data:
                answer(writer, 200, {"data": [{"id": "paced"}]})
            else:
                journal(path=path, body=(body := json.loads(data)))
                if refused := refusal(body):
                    answer(writer, *refused)
                elif not body.get("stream"):
                    await solve(writer, body)
                else:
                    await stream(writer, body, arrived)
    writer.close()


async def main():
    helper = subprocess.Popen([sys.executable, "-S", "-c", HELPER], start_new_session=True) if options.helper else None
    journal(helper=helper and helper.pid, inductor=os.environ.get("TORCHINDUCTOR_CACHE_DIR"))
    if options.fault == "start":
        die("no kernel for 128 experts")
    take_memory()
    server = await asyncio.start_server(connection, "127.0.0.1", options.port, backlog=4096)
    print("listening", flush=True)
    await server.serve_forever()


asyncio.run(main())
