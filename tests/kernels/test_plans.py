import json
import sys
from dataclasses import replace

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import EIGHT_BITS, HOPPER_FORMATS, blank, seeded, shaped_down
from kernel_gpu_cases import HUGE, ODD, REPLAYED
from tuning.surface import spec_of, survey_of

from moebench.backends import builtin
from moebench.errors import InputError
from moebench.formats.facts import NAMES
from moebench.formats.variants import FORMULAS, variant_named
from moebench.kernels import ACTIVATIONS, Activation, FusedMoE, Target, tables
from moebench.kernels.hopper import plans
from moebench.kernels.hopper.grouped import Grouped, Tile
from moebench.kernels.hopper.prefill import Block, Prefill
from moebench.kernels.hopper.single import Single, Slice, takes_gemv
from moebench.tuning.builtin_space import BuiltinSpace

HOPPER = Target("cuda", 90)


def multiples(step):
    return st.integers(1, 8192 // step).map(lambda count: step * count)


@settings(max_examples=1000)
@given(
    st.sampled_from([*HOPPER_FORMATS, *EIGHT_BITS, "int4-g32"]),
    multiples(128) | multiples(64),
    multiples(128) | multiples(32),
    st.integers(10, 256),
    st.integers(1, 10),
    st.sampled_from([1, 2, 5, 16, 17, 100, 400, 1000, 3000, 30000]),
    st.sampled_from([Activation(), Activation("relu2")]),
)
def test_hopper_tiles_suit_every_shape(format, hidden, inner, experts, top_k, tokens, activation):
    if format in ("fp8-block", "int4-g128"):
        hidden, inner = hidden + -hidden % 128, inner + -inner % 128
    inner += -inner % (64 // activation.projections)
    down = replace(shaped_down(format, experts, hidden, inner), activation=activation)
    plan = plans.choose(down, top_k, tokens, HOPPER)
    up = replace(down, shape=(experts, activation.projections * inner, hidden))
    for part, weights, choices in ((plan.up, up, 1), (plan.down, down, top_k)):
        _, rows, columns = weights.shape
        if hidden % 128 == inner % 128 == 0:  # no row is computed twice
            assert rows % (part.rows * getattr(part, "repeats", 1)) == 0
        if isinstance(plan, Single):
            steps, rest = divmod(columns * choices, 128 * part.groups)
            assert takes_gemv(down)
            assert rest == 0
            assert 1 <= part.ahead <= steps
        else:
            part.check(weights, gated=weights is up)
            assert getattr(plan, "sort", True) or tokens <= plan.tokens


@pytest.mark.parametrize(
    ("format", "hidden", "inner", "extras"),
    [
        ("mxfp4-a16", 2880, 2880, "gpt-oss"),
        ("bf16", 4096, 352, "plain"),
        ("int8", 2688, 96, "plain"),
        ("int4-g128-fp8", 2688, 384, "plain"),
        ("fp8-block", 1024, 2688, "relu2"),
        ("nvfp4-a16", 2688, 1856, "relu2"),
    ],
)
@pytest.mark.parametrize("tokens", [1, 32, 2048])
def test_the_tuners_candidates_suit_sizes_that_no_tile_divides(format, hidden, inner, extras, tokens):
    layer = blank(format, (hidden, inner, 32, 4), HOPPER, extras)
    survey = builtin.TritonLayer(layer).survey(None, [tokens], 1)
    spec = replace(spec_of((hidden, inner, 32, 4)), variant="swiglu" if extras == "plain" else extras)
    space = BuiltinSpace(spec, survey_of(**survey.facts))
    (start,) = survey.starts
    assert space.fitted(start, tokens), "the rule's own plan is pruned"
    for origin in filter(None, (space.fitted(config, tokens) for config in [start, *space.seeds(tokens, start)])):
        for config in filter(None, (space.fitted(config, tokens) for config in [origin, *space.neighbours(origin)])):
            plan = tables.plan_of(config, "hopper", HOPPER)
            assert plans.fit(plan, hidden, inner, 4, space.projections) == plan
            if not isinstance(plan, Single):
                plan.up.check(layer.up, gated=True)
                plan.down.check(layer.down, gated=False)


def test_portable_tiles_follow_the_gpus_multiprocessors_and_shared_memory():
    def plan(tokens, format="int4-g32", **properties):
        return blank(format, (4096, 7168, 8, 2), Target("cuda", 100, **properties)).plan(tokens)

    few, many = plan(1, multiprocessors=20), plan(1, multiprocessors=148)
    assert [(one.rows, one.splits) for one in (few, many)] == [(128, 1), (64, 4)]
    assert [plan(4096, "bf16", shared_bytes=size * 1024).stages for size in (99, 227)] == [2, 3]


@pytest.mark.parametrize(("format", "tokens"), [("fp8-block", 256), ("fp8-channel", 256), ("int4-g128", 32)])
def test_few_experts_still_give_the_down_projection_a_program_for_most_multiprocessors(format, tokens):
    """Mixtral at tp 8, where each of 8 experts has one tile."""
    down = plans.choose(shaped_down(format, 8, 4096, 1792), 2, tokens, HOPPER).down
    assert down.repeats == 1
    assert 8 * 4096 // down.rows >= 128


def test_a_hopper_with_fewer_multiprocessors_needs_fewer_programs():
    down, h20 = shaped_down("fp8-block", 8, 4096, 1792), replace(HOPPER, multiprocessors=78)
    assert [plans.choose(down, 2, 6144, target).down.repeats for target in (HOPPER, h20)] == [2, 4]


@pytest.mark.parametrize(("tokens", "flags"), [(8, True), (128, False), (512, False), (2048, True)])
def test_mixtral_quantizes_in_place_only_tiles_that_are_nearly_empty_or_many(tokens, flags):
    assert plans.choose(shaped_down("fp8-channel", 8, 4096, 7168), 2, tokens, HOPPER).flags == flags


@pytest.mark.parametrize("shape", [(7168, 256, 256, 8), (4096, 14336, 8, 2), (128, 128, 64, 64), (8, 8, 2, 1)])
@pytest.mark.parametrize("tokens", [1, 8192, 70_000, 3_000_000])
def test_a_pass_stays_within_offsets_and_grids(shape, tokens):
    hidden, inner, experts, top_k = shape
    layer = blank("bf16", shape, HOPPER)
    share, plan = layer.tokens_per_pass(tokens), layer.plan(tokens)
    size = getattr(plan, "tokens", 1)
    tiles = share * top_k // size + experts
    assert max(share, tiles) <= 65535
    assert tiles * size * max(hidden, inner) < 2**31
    assert share == tokens or tokens > 8192


@pytest.mark.parametrize(
    ("format", "shape", "target", "path"),
    [
        ("int4-g128", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int4-g128", (2048, 1408, 64, 6), Target("cuda", 100), "portable"),
        ("int4-g128", (8192, 8192, 256, 8), HOPPER, "portable"),
        ("int4-g128-asym", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int4-g64", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int4-g16", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("bf16", (2880, 352, 32, 4), HOPPER, "hopper"),
        ("bf16", (2880, 368, 32, 4), HOPPER, "portable"),
        ("bf16", (2848, 352, 32, 4), HOPPER, "portable"),
        ("fp8-tensor", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int8", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int8-a16", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int8-a16", (8192, 2048, 256, 8), HOPPER, "portable"),
        ("fp8-block", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("fp8-block-a16", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("fp8-channel", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("fp8-channel", (128, 2**16, 2, 1), HOPPER, "portable"),
        ("fp8-channel-a16", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("fp8-tensor-dynamic", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("mxfp4-a16", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("mxfp4", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("nvfp4-a16", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("nvfp4", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("int4-g128-fp8", (2048, 1408, 64, 6), HOPPER, "hopper"),
        ("int4-g64-fp8", (2048, 1408, 64, 6), HOPPER, "portable"),
        ("int8-a16-g128", (2048, 1408, 64, 6), HOPPER, "portable"),
    ],
)
def test_path(format, shape, target, path):
    assert blank(format, shape, target).path == path


@pytest.mark.parametrize(
    ("format", "scales", "path"),
    [
        ("int4-g128", [0, -3], "hopper"),
        ("int4-g128", [torch.nan], "portable"),
        ("int4-g128", [2.0**-120, 1], "portable"),  # bf16 cannot hold both once the larger is made to fit
        ("mxfp4-a16", [255], "portable"),
        ("mxfp4-a16", [0, 130], "portable"),
        ("nvfp4-a16", [0, 448], "hopper"),
        ("nvfp4-a16", [-1], "portable"),
    ],
)
def test_scales_that_repacking_would_change_take_the_portable_path(format, scales, path):
    up, down = builtin.kernel_projections(seeded(format, 1, 128, 128, "plain", "cpu"))
    down.scales.view(-1)[: len(scales)] = torch.tensor(scales).to(down.scales.dtype)
    assert FusedMoE(up, down, 1, HOPPER).path == path


def test_an_activation_has_a_tuned_file_of_its_own():
    layer = blank("bf16", (256, 128, 8, 2), HOPPER)
    plain, gelu = (builtin.TritonLayer(layer, "bf16", variant).table_name() for variant in ("swiglu", "geglu"))
    assert gelu == plain.replace("format=bf16,", "format=bf16,variant=geglu,") != plain


def test_the_kernels_know_every_formula_and_whether_it_has_a_gate():
    known = {name: Activation(name).projections for name in ACTIVATIONS}
    assert known == {name: variant_named(name).activation.projections for name in FORMULAS}


def test_each_gpu_case_reaches_the_kernel_that_it_names():
    for case in (case for case in ODD + HUGE + REPLAYED if case.kernel.startswith("hopper") and not case.plan):
        layer = blank(case.format, (case.hidden, case.inner, case.experts, case.top_k), HOPPER, case.extras)
        assert builtin.TritonLayer(layer).choice(case.tokens).kernel == case.kernel, str(case)


@pytest.mark.parametrize(("dtype", "path"), [(torch.float16, "hopper"), (torch.float32, "portable")])
def test_int4_scales_must_have_16_bits(dtype, path):
    layer = blank("int4-g128", (128, 128, 2, 1), Target("cuda", 80))
    assert FusedMoE(replace(layer.up, scales=layer.up.scales.to(dtype)), layer.down, 1, HOPPER).path == path


@pytest.mark.parametrize(("zero", "path"), [(31, "hopper"), (32, "portable")])
def test_a_zero_point_must_fit_its_five_bits(zero, path):
    up, down = builtin.kernel_projections(seeded("int4-g32-asym", 1, 128, 128, "plain", "cpu"))
    down.zeros[0, 0, 0] = zero
    assert FusedMoE(up, down, 1, HOPPER).path == path


@pytest.mark.parametrize(
    ("projection", "extra", "kernel"),
    [
        ("up", {}, "hopper-single"),
        ("up", {"bias": torch.empty(8, 1024)}, "hopper-grouped"),
        ("down", {"bias": torch.empty(8, 512)}, "hopper-grouped"),
        ("up", {"activation": Activation("swigluoai", 7.0, 1.702)}, "hopper-grouped"),
        ("up", {"groups": torch.empty(8, 2, 512)}, "portable-tiled"),
        ("down", {"groups": torch.empty(8, 1, 512)}, "portable-tiled"),
        ("up", {"weight_on_input": True}, "portable-tiled"),
    ],
)
def test_an_extra_on_either_projection_reaches_a_kernel_that_applies_it(projection, extra, kernel):
    layer = blank("int4-g128", (512, 512, 8, 2), Target("cuda", 80))
    weights = {"up": layer.up, "down": layer.down}
    weights[projection] = replace(weights[projection], **extra)
    assert builtin.TritonLayer(FusedMoE(**weights, top_k=2, target=HOPPER)).choice(1).kernel == kernel


@pytest.mark.parametrize(("inner", "extras"), [(96, "plain"), (128, "gpt-oss")])
def test_the_gemvs_refuse_a_layer_that_needs_masks_or_biases(inner, extras):
    layer, x = blank("bf16", (256, inner, 8, 2), HOPPER, extras), torch.empty(1, 256, device="meta")
    with pytest.raises(ValueError, match="multiples of 128, and no bias"):
        Single(Slice(8, 1), Slice(8, 1))(x, x[:, :2], x[:, :2].int(), layer.up, layer.down, x)


@pytest.mark.parametrize("arch", [80, 89, 90, 100, "gfx942", "gfx1151"])
def test_choice_is_json_and_names_emulation(arch):
    target = Target("cuda" if isinstance(arch, int) else "hip", arch)
    emulated = {"nvfp4", "mxfp4", "mxfp6-e2m3", "mxfp6-e3m2", "mxfp8", "mxfp4-mxfp8"}
    if arch != 90:
        emulated.add("int4-g128-fp8")
    if arch not in (89, 90, 100):
        emulated |= {"fp8-tensor", "fp8-channel", "fp8-block", "fp8-tensor-dynamic"}
    for format in (*NAMES, "fp8-tensor-dynamic", "fp8-block-a16", "mxfp8-a16"):
        choice = builtin.TritonLayer(blank(format, (256, 128, 8, 2), target)).choice(4)
        assert choice.notes == (("emulated",) if format in emulated else ()), format
        assert json.loads(json.dumps(choice.config))["tokens"] == 16


def test_wrong_input_shapes_are_named():
    with pytest.raises(ValueError, match=r"gates and ids \[M, 2\], but got \[4, 256\], \[4, 3\], \[4, 3\]"):
        blank("bf16", (256, 128, 8, 2), HOPPER)(torch.empty(4, 256), torch.empty(4, 3), torch.empty(4, 3))


@pytest.mark.parametrize(
    ("format", "plan", "cause"),
    [
        ("bf16", Grouped(16, Tile(splits=2), Tile(), sort=False), "only the down projection splits"),
        ("bf16", Grouped(16, Tile(32), Tile(), sort=False), "does not fit"),
        ("int4-g128", Grouped(16, Tile(depth=64), Tile(), sort=False), "depth of 128"),
        ("bf16", Grouped(16, Tile(depth=32), Tile(), sort=False), "depth of 128"),
        ("bf16", Grouped(16, Tile(512), Tile(), sort=False), "does not fit"),
        ("bf16", Single(Slice(512, 1), Slice(8, 1)), "does not fit"),
        ("bf16", Prefill(64, Block(512), Block()), "does not fit"),
        ("bf16", Grouped(16, Tile(), Tile(), extra=32), "32 extra tokens"),
        ("fp8-block", Prefill(64, Block(128), Block()), "needs 256 rows"),
        ("fp8-block", Prefill(64, Block(), Block(whole=True)), "not in fp8-block"),
        ("bf16", Prefill(64, Block(splits=2), Block()), "only the down projection"),
        ("int4-g128-fp8", Prefill(64, Block(), Block()), "need the grouped design"),
        ("bf16", Grouped(16, Tile(repeats=3), Tile()), "does not fit"),
    ],
)
def test_a_plan_that_would_compute_something_else_is_refused(monkeypatch, format, plan, cause):
    monkeypatch.setattr(triton.JITFunction, "run", lambda *arguments, **options: None)
    layer, x = blank(format, (256, 256, 8, 2), HOPPER), torch.empty(4, 256, device="meta")
    with pytest.raises(ValueError, match=cause):
        plan(x, x[:, :2], x[:, :2].int(), layer.up, layer.down, x)


@pytest.mark.parametrize("plan", [Grouped(16, Tile(), Tile(), flags=True), Prefill(64, Block(), Block(), flags=True)])
@pytest.mark.parametrize(
    ("inner", "in_place"), [(256, True), (1408, True), (8192, True), (7808, False), (14336, False)]
)
def test_rows_that_are_long_or_in_many_pieces_keep_their_quantizer_and_lose_their_flags(
    monkeypatch, plan, inner, in_place
):
    launches = []
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, **arguments: launches.append(arguments))
    layer, x = blank("fp8-channel", (256, inner, 8, 2), HOPPER), torch.empty(4, 256, device="meta")
    plan(x, x[:, :2], x[:, :2].int(), layer.up, layer.down, x)
    assert len(launches) == (5 if in_place else 6)
    assert [one["flags"] is not None for one in launches if "flags" in one] == [in_place] * 2


def test_skips_without_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(NotImplementedError, match="needs a GPU"):
        builtin.load(None)


def test_skips_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(NotImplementedError, match="triton is not installed"):
        builtin.load(None)


@pytest.fixture
def with_table(tmp_path, monkeypatch):
    def read(text):
        layer = builtin.TritonLayer(blank("bf16", (256, 128, 8, 2), HOPPER), "bf16")
        (tmp_path / layer.table_name()).write_text(text)
        layer.reread_table()
        return layer

    monkeypatch.setenv("MOEBENCH_TUNED_FOLDER", str(tmp_path))
    return read


def test_the_nearest_entry_of_a_table_wins_and_sorts_a_batch_that_outgrows_its_tile(with_table):
    plan, rule = Grouped(16, Tile(256, 8), Tile(), sort=False), with_table("{}").kernels.plan
    layer = with_table(json.dumps({"64": None, "16": tables.entry_of(plan)}))
    assert [layer.kernels.plan(size) for size in (1, 40, 41)] == [plan, replace(plan, sort=True), rule(41)]
    assert layer.choice(1).tuned_file.endswith("hopper,H=256,I=128,E=8,top_k=2,format=bf16,device_name=CPU.json")


def test_a_shipped_table_serves_unless_the_users_folder_has_one(with_table, tmp_path, monkeypatch):
    plan, shipped = Grouped(16, Tile(256, 8), Tile()), tmp_path / "shipped"
    layer = with_table("{}")
    rule = layer.kernels.plan(8)
    shipped.mkdir()
    (shipped / layer.table_name()).write_text(json.dumps({"8": tables.entry_of(plan)}))
    monkeypatch.setattr(builtin, "shipped_tables", lambda: shipped)
    assert with_table("{}").kernels.plan(8) == rule != plan
    (tmp_path / layer.table_name()).unlink()
    layer.reread_table()
    assert (layer.kernels.plan(8), layer.choice(8).tuned_file) == (plan, str(shipped / layer.table_name()))


@pytest.mark.parametrize(("target", "shared"), [(HOPPER, True), (Target("cuda", 80), False)])
def test_a_hopper_table_serves_another_card_that_has_none(with_table, tmp_path, target, shared):
    layer = builtin.TritonLayer(blank("bf16", (256, 128, 8, 2), target), "bf16")
    own = tmp_path / layer.table_name()
    other = own.with_name(own.name.replace("CPU", "A_Card"))
    other.write_text("{}")
    other.with_name(other.name.replace("bf16", "bf1")).write_text("{}")  # another format's
    layer.reread_table()
    assert layer.choice(8).tuned_file == (str(other) if shared else None)
    own.write_text("{}")
    layer.reread_table()
    assert layer.choice(8).tuned_file == str(own)


def test_every_shipped_entry_is_a_plan_that_fits_its_layer_as_it_stands():
    files = sorted(builtin.shipped_tables().glob("*.json"))
    assert files
    for file in files:
        keys = dict(part.split("=") for part in file.stem.split(",")[1:])
        hidden, inner, experts, top_k = (int(keys[key]) for key in ("H", "I", "E", "top_k"))
        layer = builtin.TritonLayer(blank(keys["format"], (hidden, inner, experts, top_k), HOPPER), keys["format"])
        assert layer.table_name() == file.name.replace(keys["device_name"], "CPU")
        entries = list(filter(None, json.loads(file.read_text()).values()))
        assert entries
        for entry in entries:
            plan = tables.plan_of(entry, "hopper", HOPPER)
            assert tables.entry_of(plan) == entry
            assert isinstance(plan, Single) or plans.fit(plan, hidden, inner, top_k) == plan


def test_an_entry_whose_partial_results_would_pass_32_bit_offsets_is_left_to_the_rule():
    layer, plan = blank("bf16", (4096, 512, 16, 8), HOPPER), Prefill(128, Block(), Block(splits=4))
    rule = layer.plan(16385)
    layer.use_table({1: tables.entry_of(plan)})
    assert (layer.plan(16384), layer.plan(16385)) == (plan, rule)


@pytest.mark.parametrize(
    "text", ["[1]", '{"many": null}', '{"1": 5}', '{"1": {"design": "tiled"}}', '{"1": {"design": "grouped"}}', "{"]
)
def test_a_damaged_table_is_named(with_table, text):
    with pytest.raises(InputError, match=r"device_name=CPU\.json"):
        with_table(text)


def test_a_folder_of_tables_that_is_not_there_is_named(with_table, monkeypatch):
    monkeypatch.setenv("MOEBENCH_TUNED_FOLDER", "absent")
    with pytest.raises(InputError, match="absent, which is no folder"):
        with_table("{}")
