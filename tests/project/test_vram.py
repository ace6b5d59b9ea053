"""The simulated card: its allocator keeps PyTorch's rules, and the replay can tell a plan that does not fit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.vram.allocator import MIB, Allocator
from benchmarks.vram.card import Card
from benchmarks.vram.life import Case
from benchmarks.vram.table import outcomes
from dreamtune.models.footprint import Footprint
from dreamtune.runtime.modules import move_as_one_block


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not split off
    ],
)
def test_sizes_are_rounded_as_pytorch_rounds_them(size, allocated, reserved):
    allocator = Allocator(100 * MIB)
    allocator.allocate(size, "stream")
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_a_segment_is_given_back_only_when_it_is_wholly_free_and_no_graph_has_it():
    allocator = Allocator(100 * MIB)
    allocator.free(allocator.allocate(60 * MIB, "stream"))
    squatter = allocator.allocate(2 * MIB, "stream")
    with pytest.raises(torch.OutOfMemoryError):
        allocator.allocate(50 * MIB, "graphs")
    allocator.free(squatter)
    allocator.pinned.add("graphs")
    allocator.free(allocator.allocate(50 * MIB, "graphs"))
    with pytest.raises(torch.OutOfMemoryError):
        allocator.allocate(60 * MIB, "stream")


@given(st.lists(st.tuples(st.integers(1, 30 * MIB) | st.integers(1, MIB), st.integers(0, 9)), max_size=40))
def test_blocks_never_overlap_and_all_merge_again(requests):
    allocator, slots = Allocator(10**12), {}
    for size, slot in requests:
        if slot in slots:
            allocator.free(slots[slot])
        slots[slot] = allocator.allocate(size, slot % 2)
        assert slots[slot].size >= size
        edges = [edge for span in sorted((x.address, x.address + x.size) for x in slots.values()) for edge in span]
        assert edges == sorted(edges)
    for block in slots.values():
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0)


def test_a_released_network_gives_its_segment_back_whatever_was_made_while_it_was_loaded():
    network = torch.nn.Linear(1024, 5 * 1024 + 8, bias=False)  # a little over 20 MiB
    card = Card(10**10)
    with card.installed():
        move_as_one_block(network, torch.device("meta"), torch.contiguous_format)
        encoded_text = torch.empty(3 * MIB // 2, dtype=torch.uint8, device="meta")
        del network
        card.empty_cache()
        assert card.allocator.reserved == 20 * MIB > encoded_text.nbytes  # its own segment, and not the network's 22


def test_a_repeated_pass_takes_what_the_traced_one_took():
    def work():
        weight = torch.ones(1024, 1024, device="meta", requires_grad=True)  # 4 MiB
        weight.expand(8, -1, -1).exp().sin().sum().backward()

    traces, peaks = {}, []
    for _ in range(2):
        card = Card(10**10)
        with card.installed():
            card.run_pass("pass", work, traces)
        peaks.append(card.allocator.peak_reserved // MIB)
    # The weight's segment, the sum's, and at once the exponential, its cosine, and that times the gradient.
    assert peaks == [20 + 2 + 3 * 32] * 2


@pytest.mark.slow
def test_the_replay_passes_a_sound_plan_and_fails_one_that_is_too_hopeful(monkeypatch):
    case = Case("sd15", {"preset": "plain"}, photos=1)
    refused, sound = outcomes([1.5, 2.9], case)
    assert (refused.plan, refused.problem, sound.problem) == (None, "", "")
    assert 1.6 * 2**30 < sound.reserved <= 2.4 * 2**30
    peaks = Footprint.training_peaks
    monkeypatch.setattr(Footprint, "training_peaks", lambda *a, **k: [peak // 4 for peak in peaks(*a, **k)])
    assert "No room" in outcomes([2.9], case)[0].problem
