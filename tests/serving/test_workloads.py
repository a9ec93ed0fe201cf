import base64
import io
import json

import pyarrow.parquet
import pytest
from PIL import Image

from moebench.errors import InputError
from moebench.serving.answers import expected_answer, is_correct
from moebench.serving.prompts import Prompt, read_prompts
from moebench.serving.workload import Workload
from moebench.specs import ServingSpec

ASKED = Prompt((("user", "How many, then?"),), answer="1,200")


def workload_of(**keys):
    usual = {"server": "", "input_tokens": 128, "output_tokens": 128, "concurrency": 1, "requests": 8, "warmup": 2}
    return Workload("a", ServingSpec(**usual | keys))


def png():
    Image.new("RGB", (2, 2)).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def read(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_prompts(str(folder / name), 10)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gsm8k.jsonl", '\n{"question": "How many, then?", "answer": "3 * 400 = 1200\\n#### 1,200"}\r\n\n'),
        ("aime.json", '[{"ID": 1, " Problem ": "How many, then?", "Solution": "x", "Answer": "1,200"}]'),
        ("wrapped.json", '{"data": [{"prompt": "How many, then?", "answer": "so \\\\boxed{1,200}"}]}'),
        ("comma.csv", 'question,answer\n"How many, then?","1,200"\n,\n'),
        ("excel.csv", "My questions\r\nQuestion; Answer\r\nHow many, then?;1,200\r\n".encode("utf-16")),
        ("total.csv", 'question,answer\n"How many, then?","1,200"\nTotal,1200\n'),
        ("sum.csv", 'id,question,answer\nSum,"How many, then?","1,200"\nGrand total:,,1200\n'),
        ("tabs.tsv", "\ufeffquestion\tanswer\nHow many, then?\t1,200"),
    ],
)
def test_every_shape_gives_the_same_prompt(tmp_path, name, text):
    assert read(tmp_path, name, text) == (ASKED,)


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"instruction": "Translate.", "input": "Bonjour"}, ["Translate.\nBonjour"]),
        ({"input": "Who?", "context": "A story."}, ["A story.\nWho?"]),
        ({"system_prompt": "Be brief.", "question": "Who?"}, ["Be brief.", "Who?"]),
        ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}}, ["Q\nA. x\nB. y"]),
        ({"question": "Q", "options": {"A": "x", "B": "y"}}, ["Q\nA. x\nB. y"]),
        ({"question": "Q", "options": "['x', 'y']"}, ["Q\n['x', 'y']"]),
        ({"prompt": [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]}, ["x"] * 3),
    ],
)
def test_no_part_of_a_prompt_is_dropped(tmp_path, row, texts):
    assert [text for _, text in read(tmp_path, "a.jsonl", json.dumps(row))[0].turns] == texts


def test_ten_choices_and_a_list_of_images(tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    row = {"question": "Q", "options": list("klmnopqrst"), "images": ["a.png"]}
    (prompt,) = read(tmp_path, "a.jsonl", json.dumps(row))
    assert (prompt.turns[0][1][-4:], prompt.image[:14]) == ("J. t", "data:image/png")
    assert [is_correct("I pick B, not J", letter) for letter in "BIJ"] == [True, False, False]
    with pytest.raises(InputError, match="2 images"):
        read(tmp_path, "b.jsonl", json.dumps(row | {"image_2": "a.png"}))


def test_answers_as_spreadsheets_write_them(tmp_path):
    prompts = read(tmp_path, "a.csv", "question;answer\nA?;3,5\nB?;0.125\nC?;−7\nD?;NaN\nE?;−0,5")
    assert [prompt.answer for prompt in prompts] == ["3.5", "0.125", "-7", None, "-0.5"]


def test_sharegpt_gives_its_first_question_and_messages_their_last(tmp_path):
    talk = [("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    rows = [
        {"conversations": []},
        {"conversations": [{"from": who, "value": text} for who, text in talk]},
        {"messages": [{"role": who, "content": text} for who, text in talk]},
    ]
    turns = [prompt.turns for prompt in read(tmp_path, "talks.json", json.dumps(rows))]
    assert turns == [(("user", "a"),), (("user", "a"), ("assistant", "b"), ("user", "c"))]


def test_mmstar_images_come_as_bytes_base64_or_files(tmp_path):
    (tmp_path / "a b.png").write_bytes(png())
    encoded = base64.b64encode(png()).decode()
    for name, image in (("bytes", png()), ("struct", {"bytes": png(), "path": "gone.png"})):
        table = pyarrow.Table.from_pylist([{"question": "Which?", "image": image, "answer": "B"}])
        pyarrow.parquet.write_table(table, tmp_path / name)
    found = [*read_prompts(str(tmp_path / "bytes"), 1), *read_prompts(str(tmp_path / "struct"), 1)]
    found += read(tmp_path, "m.tsv", f"question\timage\tanswer\nWhich?\t{encoded}\tB\nWhich?\ta b.png\tB\n")
    assert found == [Prompt((("user", "Which?"),), f"data:image/png;base64,{encoded}", "B")] * 4


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"title": "b"}', "a.jsonl:2: no prompt among title"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("a.jsonl", '{"prompt": "a", "image": "gone.png"}', "cannot read the image"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "Did you mean 'user'"),
        ("a.csv", "question,answer\n,1\n", "a.csv:2: 'question' holds no text"),
        ("a.csv", "question;answer\nHow many?;1.200\n", "a.csv:2: among semicolons, the answer '1.200' is ambiguous"),
        ("a.csv", "question,answer\nHow many?,#DIV/0!\n", "a.csv:2: the answer is the spreadsheet error"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "'prompt' is given twice"),
        ("a.jsonl", "\n", "holds no prompt"),
        ("a.csv", "question,answer\nOne, or two?,2\n", "a.csv:2: more cells"),
        ("a.csv", 'question,answer\n"One,1\nTwo,2\n', "quote"),
        ("a.csv", "name,age\nx,1\n", "no column of prompts"),
        ("a.parquet", "PAR1 and no more", "damaged Parquet"),
    ],
)
def test_a_bad_prompt_file_names_its_fault(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("reply", "expected", "right"),
    [
        ("3 boxes of 400 make 1200.", "1,200", True),
        ("So \\boxed{025}, as 5 times 5.", "25", True),
        ("The answer is 12 apples, not 13.", "12", True),
        ("It is 112.", "12", False),
        ("Answer: 1/2", "1", False),
        ("It is 1/2.", "2", False),
        ("So \\boxed{-\\dfrac{3}{4}}.", "-0.75", True),
        ("So \\boxed{\\frac{3}{4}}.", "3", False),
        ("Answer: 0.5", "\\frac{1}{2}", True),
        ("It is -12.", "12", False),
        ("<think>maybe 12", "12", False),
        ("<think>A or C?</think> B: a dog", "B", True),
        ("A dog sits there, so the choice is (C).", "C", True),
        ("A is right.", "A", True),
        ("Not A. Answer: D", "A", False),
        ("b.", "B", True),
        ("It is Paris.", "paris", True),
        ("A comparison.", "Paris", False),
    ],
)
def test_grading(reply, expected, right):
    assert is_correct(reply, expected) is right


@pytest.mark.parametrize("written", ["1200.0", "1.2E+03", "1\u00a0200", "\uff11\uff12\uff10\uff10"])
def test_numbers_as_spreadsheets_write_them(written):
    assert is_correct("It is 1,200.", expected_answer(written))


def test_token_ids_are_exact_and_share_only_the_system_prompt():
    workload = workload_of(input_tokens=10, system_tokens=30, requests=5)
    prompts = [request.body["prompt"] for request in (*workload.timed("ids"), *workload.warming("ids"))]
    assert {len(prompt) for prompt in prompts} == {40}
    assert len({tuple(prompt[:30]) for prompt in prompts}) == 1
    assert len({prompt[30] for prompt in prompts}) == 7
    assert workload.timed("ids") == workload_of(input_tokens=10, system_tokens=30, requests=5).timed("ids")


def test_generated_images_have_their_size_and_differ():
    requests = workload_of(image="320x240", system_tokens=7, requests=2).timed("chat")
    assert len(requests[0].body["messages"][0]["content"].split()) == 7
    urls = {request.body["messages"][1]["content"][0]["image_url"]["url"] for request in requests}
    assert [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size for url in urls] == [(320, 240)] * 2


def test_arrivals_keep_their_rate():
    assert workload_of(requests=4001, request_rate=50).arrivals()[-1] == pytest.approx(80, rel=0.05)
