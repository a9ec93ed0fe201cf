import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from moebench.serving.stream import RawReply, parse


@given(st.lists(st.text('aé模🙂\n"', min_size=1, max_size=3), min_size=1, max_size=4), st.booleans(), st.data())
def test_a_reply_is_the_same_wherever_the_network_cuts_it(pieces, crlf, data):
    events = [{"choices": [{"text": piece}]} for piece in pieces]
    events.append({"choices": [{"text": "", "finish_reason": "length"}], "usage": {"completion_tokens": len(pieces)}})
    end = "\r\n" if crlf else "\n"
    lines = [f"data: {json.dumps(event, ensure_ascii=False)}{end}".encode() for event in events]
    body = end.encode().join([*lines, f"data: [DONE]{end}".encode(), b""])
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, len(body) - 1), max_size=12))), len(body)]
    parsed = parse(RawReply(200, [(float(stop), body[start:stop]) for start, stop in pairwise(cuts)]))  # a byte a ms
    assert (parsed.reply.error, parsed.text, parsed.reply.output_tokens) == (None, "".join(pieces), len(pieces))
    assert parsed.reply.ttft_ms == next(cut for cut in cuts if cut >= len(lines[0]))
