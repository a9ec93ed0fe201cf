"""Tables, search spaces and the journal."""

import json
from bisect import bisect_left
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import HOPPER_FORMATS, shaped_down
from tuning.surface import spec_of, survey_of, tiles

from moebench.backends.tuned import nearest, steps_of
from moebench.errors import InputError
from moebench.kernels import Target, tables
from moebench.kernels.hopper import plans
from moebench.kernels.quantize import quantizes_tiles
from moebench.results.records import Environment
from moebench.tuning import folder
from moebench.tuning.builtin_space import BuiltinSpace
from moebench.tuning.table import edges, entry_at, entry_before, table_of
from moebench.tuning.vllm_space import K, N, VllmSpace

sizes = st.sets(st.integers(1, 300), min_size=1, max_size=6)


@given(sizes, sizes, st.booleans())
def test_a_table_changes_only_the_sizes_next_to_a_tuned_one(before, tuned, is_file):
    """What ran before is a file with these keys, or a rule that changes at them."""
    before = sorted(before)
    old = (lambda size: {"old": nearest(before, size)}) if is_file else lambda size: {"old": bisect_left(before, size)}
    survey = survey_of(steps=steps_of(old, 400), keys=before if is_file else ())
    table = table_of(survey, tuned, {size: {"new": size} for size in tuned})
    keys = list(table)
    assert keys == sorted(keys)
    assert all(entry_at(table, size) == {"new": size} for size in tuned)
    checked = {*edges(survey, table, tuned), *tuned}
    for size in range(1, 400):
        if entry_at(table, size) != entry_before(survey, size):
            place = bisect_left(keys, size)
            assert {*keys[max(0, place - 1) : place + 1]} & tuned
            key = nearest(keys, size)
            further = {other for other in checked if nearest(keys, other) == key and (other - size) * (size - key) >= 0}
            assert further or key not in tuned or size > 2 * keys[-1]


def test_no_entry_serves_both_of_vllms_int4_kernels():
    survey = survey_of(dtype="int4_w4a16", block=[0, 128], cuda_up_to=100)
    assert {100, 101} <= table_of(survey, [96, 128], {}).keys()
    space = VllmSpace(spec_of((2048, 768, 128, 8)), survey)
    assert space.fitted(tiles(16, 128, 512), 96)[K] == 256  # it must divide 768
    assert "num_warps" not in space.fitted(tiles(16, 128, 256), 96)
    assert space.fitted(tiles(16, 128, 256), 128).items() >= {"num_warps": 4, "SPLIT_K": 1}.items()


@pytest.mark.parametrize(("path", "arch"), [("hopper", 90), ("portable", 80)])
def test_entries_of_a_release_still_load(path, arch):
    """Users keep their tuned files. A new key needs a default, and an old one must stay."""
    entries = json.loads(Path(__file__).with_name("released_entries.json").read_text())[path]
    assert {entry["design"] for entry in entries} == tables.DESIGNS[path].keys()
    for entry in entries:
        assert tables.entry_of(tables.plan_of(entry, path, Target("cuda", arch))).items() >= entry.items()


def test_what_cannot_fit_is_pruned():
    hopper, amd = (
        VllmSpace(spec_of((2048, 768, 128, 8)), survey_of(**card))
        for card in ({}, {"arch": "gfx942", "shared_bytes": 2**16})
    )
    assert hopper.fitted(tiles(128, 256, 64, warps=8, stages=4), 4096)
    assert not hopper.fitted(tiles(128, 256, 256, warps=8, stages=4), 4096)  # shared memory
    assert not hopper.fitted(tiles(256, 256, 32), 4096)  # registers
    assert not hopper.fitted(tiles(128, 64, 64), 1)  # a tile that is all padding
    assert not amd.fitted(tiles(128, 256, 128, warps=8, stages=2), 4096)
    assert "matrix_instr_nonkdim" in amd.fitted(tiles(16, 64, 64), 1)
    blocks = VllmSpace(spec_of((2048, 768, 128, 8)), survey_of(dtype="fp8_w8a8", block=[128, 128]))
    assert [blocks.fitted(tiles(16, 256, 256), 1)[key] for key in (N, K)] == [256, 128]


@given(
    st.sampled_from(HOPPER_FORMATS),
    *[st.integers(1, 56).map(lambda groups: 128 * groups)] * 2,
    st.sampled_from([(8, 2), (128, 8), (60, 6)]),
    st.sampled_from([1, 2, 8, 17, 128, 512, 2048, 8192]),
)
def test_every_hopper_candidate_is_a_plan_that_divides_the_shape(format, hidden, inner, routing, tokens):
    experts, top_k = routing
    down = shaped_down(format, experts, hidden, inner)
    facts = {"kind": down.kind, "path": "hopper", "scales_steps": down.input_scaling == "group"}
    facts["quantizes_tiles"] = quantizes_tiles(down)
    space = BuiltinSpace(spec_of((hidden, inner, experts, top_k)), survey_of(**facts))
    start = tables.entry_of(plans.choose(down, top_k, tokens, Target("cuda", 90)))
    assert space.fitted(start, tokens), "the rule's own plan is pruned"
    origins = filter(None, (space.fitted(config, tokens) for config in [start, *space.seeds(tokens, start)]))
    for origin in origins:
        for config in filter(None, (space.fitted(config, tokens) for config in [origin, *space.neighbours(origin)])):
            plan = tables.plan_of(config, "hopper", Target("cuda", 90))
            assert tables.entry_of(plan) == config
            assert config["design"] == "single" or plans.fit(plan, hidden, inner, top_k) == plan
            assert space.fitted(config, tokens) == config


def header(**changes):
    environment = Environment(**{"device": "A", "gpu": True, "python": "3", "torch": "2"} | changes)
    return folder.TuningHeader(scenarios=[], overrides=[], from_scratch=False, targets={}, environment=environment)


def test_the_journal_refuses_a_second_writer_another_card_and_a_damaged_line(tmp_path):
    def refusal(header):
        with pytest.raises(InputError) as caught, folder.open_journal(tmp_path, header):
            pass
        return str(caught.value)

    with folder.open_journal(tmp_path, header()) as journal:
        journal.add(survey_of())
        assert "another moebench is writing" in refusal(header())
    with folder.open_journal(tmp_path, header()) as journal:
        assert journal.entries == [survey_of()]
    assert "device of the search was A and is B" in refusal(header(device="B"))
    assert "without --from-scratch" in refusal(header().model_copy(update={"from_scratch": True}))
    damaged = (tmp_path / folder.JOURNAL).read_text() + "{}\n"
    (tmp_path / folder.JOURNAL).write_text(damaged)
    assert "trials.jsonl:2: damaged entry" in refusal(header())
    assert (tmp_path / folder.JOURNAL).read_text() == damaged


def test_a_tuning_that_stored_no_threads_goes_on_with_any(tmp_path):
    for threads in (None, 4):
        with folder.open_journal(tmp_path, header(threads=threads)) as journal:
            journal.add(survey_of())
    assert journal.entries == [survey_of()] * 2


def test_a_table_that_the_user_edited_is_kept(tmp_path):
    assert folder.write_tables(tmp_path, {"a.json": "{}"}) is None
    assert folder.write_tables(tmp_path, {"a.json": "{}"}) is None
    (tmp_path / "configs/a.json").write_text("mine")
    assert (folder.write_tables(tmp_path, {"a.json": "{}"}) / "configs/a.json").read_text() == "mine"
