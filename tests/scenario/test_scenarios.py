import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moebench.errors import InputError
from moebench.scenario.kernel import KernelKeys
from moebench.scenario.plan import plan_cases
from moebench.scenario.reader import parse, parse_assignments
from moebench.scenario.source import Scenario, open_scenario, shipped_scenarios
from moebench.specs import keys_of

SIZES = ("hidden", "intermediate", "experts", "top_k")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *overrides, gpu=False, sides=None):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        own = {name: parse_assignments("--side-set", words) for name, words in (sides or {"run": ()}).items()}
        cases = plan_cases([open_scenario("s.yaml")], {}, parse_assignments("--set", overrides), own, gpu)
        return {case.name: case.sides if sides else keys_of(case.sides["run"].spec) for case in cases}

    return run


def test_lists_sweep_and_entries_override(plan):
    text = """
model: mixtral-8x7b
batch_size: [1, 4k]
format: [bf16, int4_w4a16]
cases:
  - {tp: 2}
  - {name: narrow, intermediate: 512, ep: 4, format: fp8-block}
  - {name: one, tokens: 7, format: fp16}
"""
    cases = plan(text)
    assert list(cases) == [
        "mixtral-8x7b tp=2 bf16 torch tokens=1",
        "mixtral-8x7b tp=2 bf16 torch tokens=4096",
        "mixtral-8x7b tp=2 int4-g128 torch tokens=1",
        "mixtral-8x7b tp=2 int4-g128 torch tokens=4096",
        "narrow tokens=1",
        "narrow tokens=4096",
        "one",
    ]
    assert [cases["mixtral-8x7b tp=2 bf16 torch tokens=1"][key] for key in SIZES] == [4096, 7168, 8, 2]
    assert [cases["narrow tokens=1"][key] for key in SIZES] == [4096, 512, 2, 2]


def test_set_beats_everything_and_without_gpu_applies_only_there(plan):
    text = "model: olmoe-1b-7b\nwithout_gpu: {model: tiny, tokens: 2}\ncases: [{tokens: 9}]"
    assert list(plan(text)) == ["tiny bf16 torch tokens=2"]
    assert list(plan(text, gpu=True)) == ["olmoe-1b-7b bf16 triton tokens=9"]
    assert list(plan(text, "batch_size=1,3")) == ["tiny bf16 torch tokens=1", "tiny bf16 torch tokens=3"]


@pytest.mark.parametrize("setting", ["backend=vllm", "format=fp16", "model=olmoe-1b-7b", "experts=4", "timing=graph"])
def test_a_key_set_per_side_is_no_part_of_the_name(plan, setting):
    cases = plan("model: tiny\ntokens: [1, 2]", sides={"base": (), "pr": (setting,)})
    assert [list(sides) for sides in cases.values()] == [["base", "pr"]] * 2
    assert all(sides["base"].spec != sides["pr"].spec for sides in cases.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: tiny\nexprets: 4", "s.yaml:2: unknown key 'exprets'. Did you mean 'experts'?"),
        ("model: tiny\nformat:\n- bf16\n- fp8-blok", "s.yaml:4: unknown format 'fp8-blok'. Did you mean 'fp8-block'?"),
        ("\nmodel: qwen3-30b", "s.yaml:2: unknown model 'qwen3-30b'. Did you mean 'qwen3-30b-a3b'?"),
        ("model: tiny\nbackend: tritn", "s.yaml:2: unknown backend 'tritn'. Did you mean 'triton'?"),
        ("model: tiny\nbackend: k.py", "Write it as 'k.py:NAME'"),
        ("model: tiny\nrouting: balnced", "Did you mean 'balanced'?"),
        ("model: tiny\ntiming: eagr", "s.yaml:2: unknown timing 'eagr'. Did you mean 'eager'?"),
        ("kind: kernal", "Did you mean 'kernel'?"),
        ("model: tiny\ncases:\n- name: a\n  topk: 1", "s.yaml:4: unknown key 'topk'. Did you mean 'top_k'?"),
        ("model: tiny\ntokens: 1\ntokens: 2", "s.yaml:3: 'tokens' is given twice"),
        ("model: tiny\ntokens: 1\nbatch_size: 2", "under another name"),
        ("model: tiny\ntokens: 8,192", "ambiguous"),
        ("model: tiny\ntokens: [1, -1]", "greater than or equal to 0"),
        ("model: tiny\ntokens: true", "valid integer"),
        ("model: tiny\ntokens: 1.5", "valid integer"),
        ("model: tiny\ntokens:", "has no value"),
        ("model: tiny\ntokens: []", "empty list"),
        ("model: tiny\ntimeout: nan", "timeout"),
        ("model: tiny\ntop_k: 9", "s.yaml:2: top_k 9 exceeds the 8 experts"),
        ("model: tiny\nlayer: 3", "these weights are seeded"),
        ("hidden: 64\nexperts: 4", "no intermediate, top_k"),
        ("model: ~nobody-at-all/x.json", "does not exist"),
        ("model: " + "x" * 300, "unknown model"),
        ("model: ./gone/config.json", "does not exist"),
        ("model: tiny\ncases: [{name: a}, {name: a, tokens: 2}]", "two different cases are called 'a'"),
        ("model: tiny\n\ttokens: 1", "s.yaml:2: not valid YAML"),
        ("", "key: value"),
        ("model: &a [*a]", "nested more than"),
        (f"model: tiny\ntokens: &n {list(range(600))}\nseed: *n", "360,000 cases"),
        (f"model: tiny\ntokens: &n {list(range(400))}\nseed: *n\ncases: [{{tp: 1}}, {{tp: 2}}]", "320,000 cases"),
        ("a0: &a0 [1]" + "".join(f"\na{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in range(9)), "aliases are expanded"),
        ("model: tiny\ntokens: [512, 1,024]", "s.yaml:2: tokens '024' is ambiguous"),
        ("model: tiny\ntokens: 1.000", "tokens '1.000' is ambiguous"),
        ("model: tiny\ntokens:1\n", "s.yaml:2: not valid YAML"),
        ("model: tiny\n---\nmodel: tiny", "one scenario in a file"),
        ('model: "C:\\Users"', "single quotes"),
        ('model: "\\U7fffffff"', "not valid YAML"),
        ('model: tiny\nname: "\\ud800"', "no character"),
        (b"model: tiny\n# caf\xe9", "s.yaml:2: not UTF-8"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_named(plan, text, message):
    with pytest.raises(InputError) as error:
        plan(text)
    assert message in str(error.value)


def test_two_kernel_files_of_one_name_are_not_one_case(tmp_path):
    scenarios = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "k.py").touch()
        scenarios.append(Scenario("s", "", parse("model: tiny\nbackend: k.py:f", "s", folder)))
    assert len(plan_cases(scenarios[:1] * 2, {}, {}, {"run": {}}, gpu=False)) == 1
    with pytest.raises(InputError, match="two different cases"):
        plan_cases(scenarios, {}, {}, {"run": {}}, gpu=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(plan, encoding):
    saved = "# é\r\nModel :  TINY \r\n\r\nTokens: 1, 2\r\ntop-k: '2'\r\nFORMAT: BF16\r\n".encode(encoding)
    assert plan(saved) == plan("model: tiny\ntokens: [1, 2]")


def test_text_as_it_is_pasted_or_typed(plan):
    pasted = "```yaml\nmodel:\xa0tiny\nformat: bf16, fp16\ncases:\n\xa0\xa0- name: cafe\u0301\n    tokens: 1,2,\n```\n"
    assert plan(pasted) == plan("model: tiny\nformat: [bf16, fp16]\ncases: [{name: caf\xe9, tokens: [1, 2]}]")


@given(st.lists(st.integers(0, 99), min_size=1, max_size=4, unique=True), st.sampled_from(["{}", "[{}]"]), st.data())
def test_sizes_mean_the_same_however_they_are_spelled(tmp_path_factory, sizes, brackets, data):
    spellings = [data.draw(st.sampled_from([f"{n}k", f"{n} K", f" {n * 1024} "])) for n in sizes]
    root = parse(f"model: tiny\ntokens: {brackets.format(','.join(spellings))}", "s", tmp_path_factory.getbasetemp())
    cases = plan_cases([Scenario("s", "", root)], {}, {}, {"run": {}}, gpu=False)
    assert [case.sides["run"].spec.tokens for case in cases] == [n * 1024 for n in sizes]


VALUES = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 2, 1e99, "", "4k", "1,2", "tiny", "bf16", "zipf-", "~nobody", "a:b", "\0", "."]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "tokens"]), inner),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from([*KernelKeys.model_fields, "cases", "name", "without_gpu"]), VALUES, max_size=3))
def test_any_scenario_gives_cases_or_a_message(tmp_path_factory, keys):
    with suppress(InputError):
        root = parse(json.dumps({"model": "tiny"} | keys), "s.yaml", tmp_path_factory.getbasetemp())
        assert plan_cases([Scenario("s.yaml", "", root)], {}, {}, {"run": {}}, gpu=False)


def test_a_missing_config_field_is_named_and_can_be_supplied(plan, tmp_path):
    (tmp_path / "config.json").write_text(
        '{"text_config": {"hidden_size": 8.0, "intermediate_size": 8, "num_experts": 2}}'
    )
    with pytest.raises(InputError, match="has no num_experts_per_tok"):
        plan("model: config.json")
    assert len(plan("model: config.json\ntop_k: 1")) == 1


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("name", [name for name in shipped_scenarios() if not name.startswith("serving")])
def test_shipped_scenarios_hold_no_impossible_case(name, gpu):
    cases = plan_cases([open_scenario(name)], {}, {}, {"run": {}}, gpu)
    assert len(cases) >= (9 if gpu else 2)
    assert [case.name for case in cases if case.sides["run"].skip] == []
