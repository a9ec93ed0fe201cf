"""An OpenAI-style server of known timing, with faults to plant. It needs only the standard library.

Every token is due at a fixed time after its request arrived, so a late one does not delay the next.
"""

import argparse
import asyncio
import json
import os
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
parser.add_argument("--strict", action="store_true", help="refuse token ids and fields beyond OpenAI's")
faults = ["start", "request", "long", "hang", "third", "short", "cache", "no-usage"]
parser.add_argument("--fault", choices=faults, default=os.environ.get("PACED_FAULT"))
options = parser.parse_args()
counters = {"spec_decode_num_drafts": 1000, "spec_decode_num_accepted_tokens": 0}
HELPER = "import signal, time; signal.signal(signal.SIGHUP, signal.SIG_IGN); time.sleep(600)"


def journal(**entry):
    if options.journal:
        with open(options.journal, "a") as file:  # noqa: PTH123
            print(json.dumps({"pid": os.getpid(), "step": options.step} | entry), file=file)


def die(message):
    print(f"Traceback (most recent call last):\n  File 'moe.py', line 1\nRuntimeError: {message}", flush=True)
    os._exit(1)


def answer(writer, status, content):
    data = (content if isinstance(content, str) else json.dumps(content)).encode()
    writer.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))


def event(content):
    data = f"data: {content if isinstance(content, str) else json.dumps(content)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def refusal(body):
    if options.strict and (unknown := {"ignore_eos", "cache_prompt", "cache_salt"} & body.keys()):
        return 422, {"detail": f"Unexpected fields in the request: {unknown}"}
    if options.strict and isinstance(body.get("prompt"), list):
        return 400, {"error": {"message": "prompt must be a string"}}
    if options.fault == "third" and body["seed"] == 2:
        return 500, {"error": {"message": "no slot is free"}}
    return None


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
            if path == "/metrics" and options.accept:
                answer(writer, 200, "".join(f'vllm:{k}_total{{engine="0"}} {v}.0\n' for k, v in counters.items()))
            elif options.key and path != "/health" and headers.get("authorization") != f"Bearer {options.key}":
                answer(writer, 401, {"error": f"wrong key: {headers.get('authorization')}"})
            elif not data:
                answer(writer, 200, {"data": [{"id": "paced"}]})
            else:
                journal(path=path, body=(body := json.loads(data)))
                if refused := refusal(body):
                    answer(writer, *refused)
                else:
                    await stream(writer, body, arrived)
    writer.close()


async def main():
    helper = subprocess.Popen([sys.executable, "-S", "-c", HELPER], start_new_session=True) if options.helper else None
    journal(helper=helper and helper.pid)
    if options.fault == "start":
        die("no kernel for 128 experts")
    server = await asyncio.start_server(connection, "127.0.0.1", options.port, backlog=4096)
    print("listening", flush=True)
    await server.serve_forever()


asyncio.run(main())
