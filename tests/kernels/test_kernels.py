"""Each algorithm against the formula, with guard pages around every buffer."""

import os

import numpy as np
import pytest
from guards import add_guard_pages
from numpy.lib.stride_tricks import sliding_window_view
from oracle import assert_close
from scipy.special import expit

from skconv._kernels import cells, compiler, fused, pixels, planning
from skconv._kernels.bank import FilterBank
from skconv._kernels.regions import get_flat_view, pool_regions
from skconv._kernels.rules import Regions
from skconv._kernels.schemes import Fourier, Winograd
from skconv._kernels.symmetry import build_patch_permutations, expand_orbits

pytestmark = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")

ALGORITHMS = {"direct": None, "winograd": Winograd, "fourier": Fourier}


@pytest.fixture(params=["start", "end"])
def loop_names(request, monkeypatch):
    return add_guard_pages(monkeypatch, request.param)


@pytest.fixture(params=[0, np.inf], ids=["wide", "narrow"])
def cell_layout(request, monkeypatch):
    monkeypatch.setattr(cells, "NARROW_CELL_WIDTH", request.param)
    monkeypatch.setattr(cells, "compute_cell_spans", cells.compute_cell_spans.__wrapped__)


def compute_expected(images, bank, stride, regions):
    patches = sliding_window_view(images.astype(float), bank.filters.shape[1:], axis=(1, 2, 3))
    patches = patches[:, :: stride[0], :: stride[1], 0]
    patches = patches.reshape(*patches.shape[:3], -1)
    z = patches @ bank.filters.reshape(len(bank.filters), -1).T
    if bank.floor is not None:
        energy = patches.var(axis=3) if bank.centers else np.square(patches).mean(axis=3)
        z /= np.sqrt(energy + bank.floor)[..., None]
    z += bank.bias
    above, below = (z - bank.threshold).clip(0), (-z - bank.threshold).clip(0)
    maps = {
        "identity": z,
        "sigmoid": expit(z),
        "threshold": above,
        "two_sided": np.concatenate([above, below], axis=3),
    }[bank.activation]
    valid_mask = np.ones(maps.shape, bool)
    if regions.missing is not None:
        valid_mask[regions.missing] = False

    def compute_totals(region):
        x, options = maps[region], {"axis": (1, 2), "where": valid_mask[region]}
        count, top = valid_mask[region].sum(axis=(1, 2)), x.max(**options, initial=-np.inf)
        if regions.rule == "moments":
            return np.hstack([count, x.mean(**options), count * x.var(**options), top])
        return top if regions.rule == "max" else x.sum(**options) / x[0, ..., 0].size

    pooled = [
        [compute_totals(np.s_[:, a:b, c:d]) for c, d in regions.columns] for a, b in regions.rows
    ]
    return np.transpose(pooled, (2, 0, 1, 3))


def check_convolution(shape, plan, n=3, rule="mean", gain=1.0, missing_fraction=0, **response):
    """Pool a corner, an overlapping region and the last position of random images."""
    rng = np.random.default_rng(0)
    size = (np.subtract(shape.map_size, 1) * shape.stride + shape.filters[1:3]).tolist()
    images = rng.normal(size=(n, *size, shape.filters[3])).astype(np.float32)
    filters = rng.normal(size=shape.filters)
    if shape.has_group_spectra:
        permutations = build_patch_permutations(shape.filters[1:], "dihedral", "dihedral")
        filters = expand_orbits(filters[::8].reshape(-1, filters[0].size), permutations)
        filters = filters.reshape(shape.filters)
    filters = (gain * filters / np.sqrt(filters[0].size)).astype(np.float32)
    response = {"activation": "two_sided", "threshold": 0.3} | response
    bank = FilterBank(filters, rng.normal(size=shape.filters[0]), **response)
    rows, columns = (np.array([[0, m // 2 + 1], [m // 3, m], [m - 1, m]]) for m in shape.map_size)
    regions = Regions(rows, columns, rule, np.outer(np.diff(rows), np.diff(columns)))
    if missing_fraction:
        missing = rng.random((n, *shape.map_size)) < missing_fraction
        missing[0] = missing[:, -1, -1] = False
        regions = regions._replace(missing=missing)
    before = (images.copy(), filters.copy())
    expected = compute_expected(images, bank, shape.stride, regions)
    if n % 2:  # the other cases let the kernel allocate its result
        regions = regions._replace(output_buffer=np.empty(expected.shape, np.float32))
    pooled = fused.convolve_and_pool(images, bank, shape.stride, regions, plan)
    assert_close(pooled, expected, 1e-5 * gain)
    assert np.array_equal(images, before[0])
    assert np.array_equal(filters, before[1])
    return pooled


def find_first_plan(shape, kind, lanes=None):
    plans = (plan for plan in planning.iter_candidate_plans(shape) if lanes in (None, plan.lanes))
    return next(p for p in plans if (p.schemes and type(p.schemes[0])) is ALGORITHMS[kind])


def iter_edge_case_shapes():
    """Yield shapes with partly filled tiles, groups and registers, all 3x3 once unstrided."""
    many = 4 * planning.LANES + 3
    yield planning.Workload((1, 1), (1, 3, 3, 3), (1, 1))
    yield planning.Workload((13, 11), (many, 3, 3, 3), (1, 1))
    yield planning.Workload((2, 131), (2, 3, 3, 7), (1, 1))
    yield planning.Workload((67, 1), (many, 3, 3, 16), (1, 1))
    yield planning.Workload((5, 6), (many, 5, 8, 3), (2, 3))


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_each_algorithm_stays_inside_its_buffers(kind, loop_names):
    for n, shape in zip([1, 3, 2, 1, 5], iter_edge_case_shapes(), strict=True):
        check_convolution(
            shape, find_first_plan(shape, kind), n, floor=0.1 if n > 1 else None, centers=n > 2
        )
    assert {"_convolve_blocks", "fill_gains"} <= set(loop_names)


@pytest.mark.parametrize("kind", ["direct", "winograd"])
@pytest.mark.parametrize("registers", [1, 3])
def test_blocks_of_any_width_stay_inside_their_buffers(registers, kind, loop_names):
    sigmoid = {"activation": "sigmoid", "threshold": 0.0, "rule": "max"}
    for shape, response in zip(iter_edge_case_shapes(), [{}, sigmoid, {}, {}, {}], strict=True):
        check_convolution(
            shape, find_first_plan(shape, kind, registers * compiler.LANES), **response
        )


@pytest.mark.parametrize("registers", [1, 2, 3])
def test_group_spectra_give_the_responses_and_stay_inside_their_buffers(registers, loop_names):
    lanes = 8 * registers * compiler.LANES
    for n, map_size, filters, stride in [
        (1, (1, 1), (8, 1, 1, 8), (1, 1)),
        (3, (13, 11), (lanes + 24, 2, 2, 24), (1, 1)),
        (2, (2, 131), (lanes, 3, 3, 16), (2, 3)),
    ]:
        shape = planning.Workload(map_size, filters, stride, has_group_spectra=True)
        plans = planning.iter_candidate_plans(shape)
        plan = next(plan for plan in plans if plan.uses_group_spectra and plan.lanes == lanes)
        check_convolution(shape, plan, n, floor=0.1)


@pytest.mark.parametrize("maps", [(3, 1100), (40, 31), (5, 6)], ids=["parts", "rows", "images"])
def test_each_kind_of_direct_tile_ends_inside_its_buffers(maps, loop_names):
    shape = planning.Workload(maps, (3, 2, 2, 1), (1, 2))
    check_convolution(shape, find_first_plan(shape, "direct"), n=11, floor=0.1)


@pytest.mark.slow
@pytest.mark.skipif(compiler.LANES == 16, reason="the other tests run at this width")
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_sixteen_lanes_work_on_any_cpu(kind, loop_names, monkeypatch):
    monkeypatch.setattr(planning, "LANES", 16)
    for shape in iter_edge_case_shapes():
        if shape.filters[0] > 16:
            check_convolution(shape, find_first_plan(shape, kind))
    check_convolution(shape, find_first_plan(shape, kind, 16 if kind == "fourier" else 48))


@pytest.mark.parametrize("fuses_first_pass", [False, True])
@pytest.mark.parametrize("kind", ["winograd", "fourier"])
def test_the_fused_first_pass_works_on_any_cpu(kind, fuses_first_pass, loop_names):
    shape = list(iter_edge_case_shapes())[1]
    check_convolution(
        shape, find_first_plan(shape, kind)._replace(group=3, fuses_first_pass=fuses_first_pass)
    )


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 12, 24, 48])
def test_a_tile_of_any_depth_is_transformed_whole(lanes, monkeypatch):
    add_guard_pages(monkeypatch, "end")
    for channels in range(5, 60):
        shape = planning.Workload((4, 4), (2, 3, 3, channels), (1, 1))
        check_convolution(
            shape, find_first_plan(shape, "winograd")._replace(lanes=lanes, group=1), n=1
        )


@pytest.mark.parametrize("rule", ["mean", "max", "moments"])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_each_algorithm_excludes_missing_positions(kind, rule, loop_names, cell_layout):
    shape = list(iter_edge_case_shapes())[1]
    check_convolution(shape, find_first_plan(shape, kind), rule=rule, missing_fraction=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["mean", "max", "moments"])
@pytest.mark.parametrize("activation", ["identity", "sigmoid", "two_sided"])
def test_missing_positions_in_one_image_change_no_bit_of_another(activation, rule, cell_layout):
    shape = planning.Workload((9, 8), (3, 3, 3, 3), (1, 1))
    options = {"rule": rule, "activation": activation, "threshold": 0.0, "floor": 0.1}
    whole, masked = (
        check_convolution(shape, find_first_plan(shape, "direct"), missing_fraction=h, **options)
        for h in (0, 0.3)
    )
    assert np.array_equal(whole[0], masked[0])
    assert not np.array_equal(whole[1], masked[1])


@pytest.mark.parametrize("rule", ["mean", "max", "moments"])
@pytest.mark.parametrize("activation", ["identity", "sigmoid", "threshold", "two_sided"])
def test_activations_and_rules_equal_their_formulas(activation, rule, loop_names, cell_layout):
    shape = planning.Workload((7, 5), (3, 3, 3, 3), (1, 1))
    threshold = 0.0 if activation in ("identity", "sigmoid") else 0.3
    check_convolution(
        shape,
        find_first_plan(shape, "direct"),
        rule=rule,
        activation=activation,
        threshold=threshold,
    )


def test_a_saturated_sigmoid_is_zero_or_one():
    shape = planning.Workload((7, 5), (3, 3, 3, 3), (1, 1))
    check_convolution(
        shape, find_first_plan(shape, "direct"), gain=300.0, activation="sigmoid", threshold=0.0
    )


@pytest.mark.slow
def test_all_tile_sizes_equal_the_formula(monkeypatch):
    add_guard_pages(monkeypatch, "end")
    shape = planning.Workload((50, 50), (3, 3, 3, 3), (1, 1))
    tested_sizes = set()
    for plan in planning.iter_candidate_plans(shape):
        # The two axes' codelets are independent, so square tiles reach all of them.
        if plan.schemes and plan.schemes[0].size == plan.schemes[1].size:
            check_convolution(shape, plan, n=1)
            tested_sizes.add(plan.schemes[0].size)
    assert tested_sizes == {*planning.WINOGRAD_SIZES, *planning.FOURIER_SIZES}


@pytest.mark.parametrize("patch", [(1, 3), (3, 1)])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_all_algorithms_take_a_patch_of_one_line(kind, patch, loop_names):
    shape = planning.Workload((9, 7), (3, *patch, 3), (1, 1))
    check_convolution(shape, find_first_plan(shape, kind))


def test_a_patch_of_one_line_never_gets_a_large_winograd_tile_across_it():
    plans = planning.iter_candidate_plans(planning.Workload((6, 8), (162, 1, 3, 54), (1, 1)))
    downs = {plan.schemes[0] for plan in plans if plan.schemes and plan.parts == 1}
    assert downs == {Winograd(min(planning.WINOGRAD_SIZES), 1)}


def test_rescaling_rounds_only_once(loop_names):
    images = 1e9 + np.arange(2 * 3 * 5 * 3.0).reshape(2, 3, 5, 3)
    rescaled, peaks = pixels.rescale_images(
        images, np.full(3, 1e9), np.array([1, 2, 0.5]), "float32"
    )
    assert np.array_equal(rescaled, (images - 1e9) * [1, 2, 0.5])
    assert np.array_equal(peaks, rescaled.max(axis=(1, 2, 3)))
    assert loop_names


@pytest.mark.parametrize("rule", ["mean", "max", "moments"])
@pytest.mark.parametrize("window", [np.s_[:], np.s_[1:, 2:-1, 3:], np.s_[::-1, :, ::2]], ids=str)
def test_a_window_of_stored_maps_is_pooled_without_a_copy(window, rule, loop_names):
    values = np.random.default_rng(0).random((3, 50, 11, 5), np.float32)[window]
    rows, columns = (np.array([[0, 3], [1, length]]) for length in values.shape[1:3])
    regions = Regions(rows, columns, rule, np.outer(np.diff(rows), np.diff(columns)))
    identity = FilterBank(np.eye(5).reshape(5, 1, 1, 5), np.zeros(5))
    assert_close(
        pool_regions(values, regions), compute_expected(values, identity, (1, 1), regions), 1e-6
    )
    assert loop_names in (["pool_flat"], ["_pool_moments"])
    assert np.shares_memory(get_flat_view(values)[0], values) == (min(values.strides) > 0)


def test_out_of_bounds_regions_are_rejected():
    spans = np.array([[0, 5]])
    regions = Regions(spans, spans, "mean", np.array([[25]]))
    with pytest.raises(ValueError, match="extend beyond"):
        pool_regions(np.zeros((1, 4, 5, 1)), regions)
    bank = FilterBank(np.zeros((1, 3, 3, 1), np.float32), np.zeros(1))
    plan = next(planning.iter_candidate_plans(planning.Workload((5, 5), (1, 3, 3, 1), (1, 1))))
    with pytest.raises(ValueError, match="Expected images"):
        fused.convolve_and_pool(np.zeros((1, 6, 7, 1), np.float32), bank, (1, 1), regions, plan)
