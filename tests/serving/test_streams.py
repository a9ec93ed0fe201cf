import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moebench.compare.serving import acceptance_length, summarize
from moebench.results.serving import Drafts, Served, time_per_token
from moebench.serving.counters import counted_between, drafts_in, read_counters
from moebench.serving.stream import RawReply, parse

# Tokens, events with text, TTFT and TPOT, as the recordings' notes give them.
RECORDED = {
    "completions": (12, 12, 495.4, 107.3),
    "chat": (12, 12, 409.9, 109.4),
    "chat_one_token": (1, 1, 390.7, None),
    "chat_no_usage_eos": (8, 7, 386.0, 108.9),
    "completions_multibyte": (12, 3, 1902.2, 82.8),
    "completions_context_full": (6, 6, 2036.3, 142.6),
    "completions_ngram": (24, 24, 1667.1, 97.0),
    "completions_cached": (4, 4, 100.1, 96.5),
    "chat_draft": (24, 24, 1345.5, 621.1),
    "completions_draft": (24, 24, 1540.0, 568.9),
    "chat_moe": (16, 16, 17913.8, 429.6),
}


def replay(captures, name):
    times = json.loads((captures / "llama_requests.json").read_text())[f"llama_{name}.sse"]["event_ms"]
    events = (captures / f"llama_{name}.sse").read_bytes().split(b"\n\n")[:-1]
    return parse(RawReply(200, [(time, event + b"\n\n") for time, event in zip(times, events, strict=True)]))


def stream(*events, broken=None):
    lines = (event if isinstance(event, str) else f"data: {json.dumps(event)}" for event in events)
    return parse(RawReply(200, [(10.0 * i, f"{line}\n\n".encode()) for i, line in enumerate(lines, 1)], broken))


def chat(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_llama_streams(captures, name):
    tokens, events, ttft, tpot = RECORDED[name]
    reply = replay(captures, name).reply
    assert (reply.error, reply.output_tokens, len(reply.gaps_ms) + 1) == (None, tokens, events)
    assert reply.ttft_ms == pytest.approx(ttft, abs=0.06)
    assert time_per_token(reply.ttft_ms, reply.latency_ms, tokens) == pytest.approx(tpot, abs=0.06)
    assert reply.held_back == (name == "completions_multibyte")
    assert reply.cached_tokens == (22 if name == "completions_cached" else 0)


@pytest.mark.parametrize(("name", "steps"), [("completions_ngram", 5), ("chat_draft", 8), ("completions_draft", 8)])
def test_acceptance_counts_steps_without_a_draft(captures, name, steps):
    assert acceptance_length(replay(captures, name).drafts, [24]) == pytest.approx(23 / steps)


@pytest.mark.parametrize("name", ["vllm_chat", "vllm_chat_eagle3", "vllm_completions_eagle3"])
def test_vllm_tokens_come_from_usage_however_the_bytes_are_cut(captures, name):
    data = (captures / f"{name}.sse").read_bytes()
    whole = parse(RawReply(200, [(1.0, data)]))
    assert whole.reply.output_tokens == len(whole.text.split()) == 24
    assert (len(whole.reply.gaps_ms) < 23) == ("eagle3" in name)
    windows = data.replace(b"\n", b"\r\n")
    assert parse(RawReply(200, [(1.0, windows[i : i + 7]) for i in range(0, len(windows), 7)])) == whole


def test_vllm_counters_give_the_acceptance_of_their_own_tool(captures):
    text = (captures / "vllm_metrics_eagle3.txt").read_text()
    after = text.replace("} 1397.0", f"}} {1397 + 546}.0").replace("} 1202.0", "} 1.677e+03")
    drafts = drafts_in(counted_between(read_counters(text), read_counters(after)))
    assert drafts == Drafts(accepted=475, steps=546)
    reported = json.loads((captures / "vllm_bench_eagle3.json").read_text())["spec_decode_acceptance_length"]
    assert acceptance_length(drafts, [128] * 8) == pytest.approx(reported)
    llama = read_counters((captures / "llama_metrics_draft.txt").read_text())
    assert drafts_in(counted_between(llama, llama)) is None


def test_recorded_errors_are_quoted(captures):
    reply = parse(RawReply(400, [(1.0, (captures / "llama_error_context.json").read_bytes())])).reply
    assert reply.error.startswith("HTTP 400: request (601 tokens) exceeds")


def test_roles_and_comments_are_no_tokens_but_thoughts_are():
    details = {"spec_tokens_details": {"spec_verify_ct": 2, "spec_num_correct_drafts": 3}}
    last = {"choices": [], "usage": {"completion_tokens": 6}, "sglext": details}
    parsed = stream(chat(role="assistant", content=""), ": ping", chat(reasoning="hm"), chat("stop", content="4"), last)
    assert (parsed.reply.ttft_ms, parsed.reply.latency_ms, parsed.text) == (30, 40, "4")
    assert acceptance_length(parsed.drafts, [6]) == 2.5


def test_without_usage_chunks_are_not_counted():
    summary = summarize(Served(replies=[stream(chat(content="a"), chat("stop", content="b")).reply], seconds=1))
    assert (summary.ttft.median, summary.tpot.median, summary.output_tokens) == (10, None, None)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([chat(content="a")], "ended before"),
        ([chat(content="a"), {"error": {"message": "engine died"}}, "data: [DONE]"], "engine died"),
        ([chat(content="a"), 'error: {"message": "context shift"}'], "context shift"),
        ([chat("abort", content="a"), "data: [DONE]"], "abort"),
        (["data: [DONE]"], "no streamed token"),
        (['{"choices": [{"text": "whole"}]}'], "no streamed token"),
        (["data: <html>"], "not of the OpenAI API"),
    ],
)
def test_half_a_reply_is_a_failure(events, cause):
    assert cause in stream(*events).reply.error


def usage(tokens, **more):
    return {"choices": [], "usage": {"completion_tokens": tokens, **more}}


WORDS = [*(chat(content="word ") for _ in range(7)), chat("length", content="word ")]


@pytest.mark.parametrize(
    "noise", ["data: ping", "event: ping\ndata: 17", "data: keep-alive", "data:", chat(content="")]
)
def test_pings_and_an_empty_first_chunk_are_no_tokens(noise):
    reply = stream(noise, *WORDS, usage(8)).reply
    assert (reply.error, reply.ttft_ms, reply.latency_ms, reply.held_back) == (None, 20, 90, False)


@pytest.mark.parametrize("counts", [usage(-8), usage(8, prompt_tokens=-1), usage(2)])
def test_impossible_usage_fails_the_request(counts):
    assert "usage is impossible" in stream(*WORDS, counts).reply.error


def test_a_reply_that_a_proxy_held_gives_no_tpot():
    events = [f"data: {json.dumps(event)}\n\n".encode() for event in (*WORDS, usage(8))]
    reply = parse(RawReply(200, [(80.0, b"".join(events[:-2])), (100.0, b"".join(events[-2:]))])).reply
    summary = summarize(Served(replies=[reply], seconds=1))
    assert (summary.tpot.median, summary.buffered) == (None, 1)


def test_reasoning_that_is_not_streamed_is_left_out_of_tpot():
    reply = stream(*WORDS, usage(38, completion_tokens_details={"reasoning_tokens": 30})).reply
    summary = summarize(Served(replies=[reply], seconds=1))
    assert (summary.tpot.median, summary.hiding) == (10, 1)


THOUGHT = [chat(reasoning_content="hm ")] * 30


@pytest.mark.parametrize(
    ("events", "hiding"),
    [
        ([*[chat(content="")] * 30, *WORDS, usage(38)], 1),
        ([*[chat(role="assistant", content="")] * 31, *WORDS, usage(38)], 1),
        ([*WORDS, usage(38, reasoning_tokens=30)], 1),
        ([*THOUGHT, *WORDS, usage(8, prompt_tokens=5, total_tokens=43, reasoning_tokens=30)], 0),
        ([f"\ufeffdata: {json.dumps(WORDS[0])}", *WORDS[1:], usage(8)], 0),
    ],
)
def test_tpot_is_the_pace_of_the_stream_however_reasoning_is_sent_and_counted(events, hiding):
    summary = summarize(Served(replies=[stream(*events).reply], seconds=1))
    assert (summary.tpot.median, summary.hiding, summary.held_back) == (10, hiding, 0)


def test_a_long_reply_in_bundles_gives_no_tpot_unless_its_first_token_came_alone():
    bundle, closing = chat(content=" word" * 4), [chat("length"), usage(201)]
    assert stream(*[bundle] * 50, *closing).reply.buffered
    assert not stream(WORDS[0], *[bundle] * 50, *closing).reply.buffered
    flushes = [[WORDS[0]] * 4] * 50 + [closing]
    chunks = ["".join(f"data: {json.dumps(event)}\n\n" for event in flush).encode() for flush in flushes]
    assert parse(RawReply(200, [(10.0 * i, chunk) for i, chunk in enumerate(chunks, 1)])).reply.buffered


def test_one_reply_without_usage_leaves_no_rate():
    summary = summarize(Served(replies=[stream(*WORDS, usage(8)).reply, stream(*WORDS).reply], seconds=1))
    assert (summary.tpot.median, summary.tokens_per_second, summary.uncounted) == (10, None, 1)


KEYS = st.sampled_from(
    ["choices", "delta", "text", "content", "usage", "completion_tokens", "timings", "finish_reason"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4))
def test_any_events_give_a_time_or_an_error(events):
    reply = stream(*(f"data: {json.dumps(event)}" for event in events), "data: [DONE]").reply
    assert (reply.error is None) != (reply.ttft_ms is None)
