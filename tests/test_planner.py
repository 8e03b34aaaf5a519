"""Properties of plans, and the choices that the planner must get right."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.plan import planner, simulation
from gradwire.plan.planner import MIB, Gradient, Workload
from gradwire.plan.schedule import Kind, part_bounds
from gradwire.plan.simulation import Load, Network, Pace

seconds = st.floats(0, 1)
networks = st.builds(
    Network, st.integers(2, 9), st.floats(1e6, 1e10), st.floats(0, 0.01), st.booleans()
)


@st.composite
def workloads(draw):
    forms = st.tuples(st.integers(0, 10**6), st.sampled_from([2, 4, 8]), seconds, seconds)
    gradients = tuple(
        Gradient(number, elements, itemsize, str(itemsize), ready, needed)
        for number, (elements, itemsize, ready, needed) in enumerate(
            draw(st.lists(forms, min_size=1, max_size=12))
        )
    )
    drifts = draw(st.sampled_from([(1.0,), (0.7, 1.0, 1.3)]))
    pace = Pace(1.0, 1.0, draw(seconds), draw(st.booleans()), draw(seconds), drifts)
    return Workload(gradients, pace)


def layers(count, mib, step, **pace):
    """Equal layers that take `step` seconds, a third of it in forward."""
    gradients = tuple(
        Gradient(n, int(mib * MIB / 4), 4, "", (1 - n / count) * step * 2 / 3, n / count * step / 3)
        for n in range(count)
    )
    return Workload(gradients, Pace(step * 2 / 3, step / 3, **pace))


@given(workloads(), networks, st.booleans())
def test_every_plan_moves_every_element_once(work, network, priority):
    plans = [*planner.candidates(work, network, priority=priority), planner.first_plan(work, 3)]
    for plan in plans:
        reached = {}
        for pieces in plan.schedule.slices:
            assert len({work.gradients[piece.tensor].kind for piece in pieces}) == 1
            for number, start, stop in pieces:
                assert start == reached.get(number, 0)
                assert len(pieces) == 1 or stop - start == work.gradients[number].elements
                reached[number] = stop
        assert reached == {gradient.index: gradient.elements for gradient in work.gradients}
        kinds = {}
        for kind, index in plan.schedule.order:
            kinds.setdefault(index, []).append(kind)
        assert len(kinds) == len(plan.schedule.slices)
        assert all(
            each in ([Kind.ALL_REDUCE], [Kind.REDUCE, Kind.GATHER]) for each in kinds.values()
        )


@given(workloads(), networks, st.booleans())
def test_no_prediction_beats_the_limit(work, network, priority):
    plan = planner.best_plan(work, network, priority=priority)
    sent = 2 * (1 - 1 / network.parties) * sum(gradient.nbytes for gradient in work.gradients)
    assert (
        plan.seconds
        >= max(work.pace.backward + work.pace.forward, sent / network.bandwidth) * 0.999
    )
    assert plan == planner.best_plan(work, network, priority=priority)


@given(st.integers(0, 10**9), st.integers(1, 64))
def test_owners_share_a_slice_evenly(elements, parts):
    bounds = part_bounds(elements, parts)
    sizes = [high - low for low, high in pairwise(bounds)]
    assert sum(sizes) == elements
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("clipped", [False, True])
def test_priority_hides_the_wire_behind_both_passes(clipped):
    work = layers(50, 2, step=1.0, clipped=clipped, contention=0.15)
    network = Network(4, 1.5 * 100 * MIB, 1e-4)
    plan = planner.best_plan(work, network, priority=True)
    assert plan.seconds < 1.15
    assert planner.best_plan(work, network, priority=False).seconds > 1.33
    # Once everything is pushed, first layers come back first.
    order, slices = plan.schedule.order, plan.schedule.slices
    last_push = max(at for at, (kind, _) in enumerate(order) if kind == Kind.REDUCE)
    pulled = [slices[index][0].tensor for _, index in order[last_push + 3 :]]
    assert len(pulled) > 5
    assert pulled == sorted(pulled)


def test_a_plan_leaves_pulls_for_forward_in_case_backward_gets_quicker():
    # At the measured pace, backward is just long enough for all the traffic.
    work, network = layers(50, 2, step=1.5), Network(2, 100 * MIB, 1e-4)
    unsure = replace(work, pace=replace(work.pace, drifts=(0.7, 1.0, 1.2)))
    steady, hedged = (planner.best_plan(w, network, priority=True) for w in (work, unsure))
    assert {kind for kind, _ in steady.schedule.order} == {Kind.ALL_REDUCE}
    assert {kind for kind, _ in hedged.schedule.order[-15:]} == {Kind.GATHER}
    assert steady.seconds < hedged.seconds < 1.03 * steady.seconds


def test_a_fixed_order_is_timed_at_each_drift():
    loads = [Load(MIB, ready, 0.0, False, Kind.ALL_REDUCE) for ready in (0.0, 1.0)]
    network, pace = Network(2, MIB, 0.0), Pace(1.0, 0.0, contention=0.0, drifts=(0.5, 2.0))
    outcome = simulation.simulate(loads, pace, network, MIB, priority=True, guards=0)
    # Each takes a second. A quick backward gains nothing, and a slow one leaves a gap.
    assert (outcome.seconds, outcome.expected) == (2.0, (2.0 + 3.0) / 2)


def test_two_parties_swap_the_slice_that_forward_needs_first():
    plan = planner.sliced_plan(layers(8, 8, 1.0), Network(2, 5e7, 1e-4), 8 * MIB, priority=True)
    assert [index for kind, index in plan.schedule.order if kind == Kind.ALL_REDUCE] == [7]


def test_a_small_model_on_a_fast_link_goes_inline():
    plan = planner.best_plan(layers(8, 0.1, step=0.005), Network(2, 3e9, 1e-4), priority=True)
    assert plan.inline
    assert len(plan.schedule.slices) == 1


def test_a_large_model_goes_inline_only_where_overlap_costs_more_than_it_hides():
    loopback = Network(2, 1e9, 1e-4, effort=1e-9)
    busy, idle = (layers(160, 0.6, step=1.2, contention=share) for share in (1.0, 0.2))
    assert planner.best_plan(busy, loopback, priority=True).inline
    assert not planner.best_plan(idle, loopback, priority=True).inline
    assert not planner.best_plan(layers(160, 0.6, step=0.2), loopback, priority=True).inline
    assert planner.best_plan(layers(3000, 0.004, step=0.05), loopback, priority=True).inline


def test_a_slower_processor_makes_fewer_transfers():
    work = layers(50, 2, step=1.0)
    quick, slow = (
        planner.best_plan(work, Network(4, 1.5e8, 1e-4, call=call), priority=True)
        for call in (2e-7, 1e-5)
    )
    assert len(slow.schedule.order) < len(quick.schedule.order)


def test_slices_grow_with_the_link():
    work = layers(20, 16, step=1.0)
    slow, fast = (
        planner.best_plan(work, Network(4, rate, 1e-4), priority=True) for rate in (4e8, 1e10)
    )
    assert slow.slice_bytes <= fast.slice_bytes
    assert fast.slice_bytes >= 4 * MIB


def coded(work):
    gradients = tuple(replace(gradient, ratio=0.5) for gradient in work.gradients)
    return replace(work, gradients=gradients, block=256)


@given(workloads(), networks, st.booleans())
def test_coded_slices_are_whole_blocks_and_ignore_timing(work, network, priority):
    timeless = Workload(tuple(replace(g, ready=0.0, needed=0.0) for g in work.gradients))
    slices = planner.first_plan(coded(timeless), network.parties).schedule.slices
    for plan in planner.candidates(coded(work), network, priority=priority):
        assert plan.schedule.slices == slices
        both = [
            (kind, index) for kind in (Kind.REDUCE, Kind.GATHER) for index in range(len(slices))
        ]
        assert sorted(plan.schedule.order) == both
    for pieces in slices:
        for number, start, stop in pieces:
            assert start % 256 == 0
            assert stop % 256 == 0 or (len(pieces), stop) == (1, work.gradients[number].elements)


@pytest.mark.parametrize(
    ("ratio", "mib", "slice_mib"), [(0.5, 96, 2), (1 / 15, 96, 8), (1 / 15, 32, 4), (1 / 15, 8, 2)]
)
def test_a_thin_codec_has_larger_slices_in_a_large_model(ratio, mib, slice_mib):
    work = Workload((planner.Gradient(0, mib * MIB // 4, 4, ratio=ratio),), block=256)
    assert len(planner.first_plan(work, 2).schedule.slices) == mib // slice_mib


def test_a_small_layer_stays_dense_on_loopback():
    gradient, shortcut = planner.Gradient(0, 400_000, 4), planner.Shortcut(0, 333_000, 0.002)
    assert not planner.pays(shortcut, gradient, Network(2, 4e9 / 8, 2e-4))
    assert planner.pays(shortcut, gradient, Network(2, 1e9 / 8, 2e-4))


def test_a_shortcut_is_taken_where_it_saves_more_than_it_costs():
    work, shortcut = layers(4, 100, step=1.0), planner.Shortcut(2, sent=MIB, seconds=0.1)
    slow, fast = Network(2, 1e8, 1e-4), Network(2, 3e9, 1e-4)
    assert [planner.pays(shortcut, work.gradients[2], link) for link in (slow, fast)] == [
        True,
        False,
    ]
    dense, routed = (
        planner.best_plan(w, slow, priority=True) for w in (work, work.taking([shortcut]))
    )
    assert {piece.tensor for pieces in routed.schedule.slices for piece in pieces} == {0, 1, 3}
    assert routed.seconds == pytest.approx(0.75 * dense.seconds, rel=0.1)
