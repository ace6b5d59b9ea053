"""The order of the ring's uploads, waits and reuse of its bytes, on a simulated card."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

from dreamtune.runtime.device import Runtime
from dreamtune.runtime.frozen.formats import EXACT, FORMATS
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import Ring, room_for
from dreamtune.runtime.recomputing import recomputed
from tests.streams import Card

CPU = Runtime(torch.device("cpu"), "fp32")
WIDTH = 16
STEPS = 2  # the second begins with what the first left in the ring
SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]


class Network:
    """Residual blocks of linear layers with random widths."""

    def __init__(self, seed, format=EXACT, blocks=4):
        self.random = random.Random(seed)
        self.reads = Counter()
        self._format = format
        generator = torch.Generator().manual_seed(seed)
        self._tokens = torch.randn(STEPS, 3, WIDTH, generator=generator)
        self._blocks = []
        for _ in range(blocks):
            widths = [WIDTH, *(8 * self.random.randint(1, 8) for _ in range(self.random.randint(1, 3))), WIDTH]
            weights = [torch.randn(rows, columns, generator=generator) / 4 for columns, rows in pairwise(widths)]
            self._blocks.append([format.pack(weight) for weight in weights])
        self.largest_layer = max(map(room_for, chain(*self._blocks)))
        self.largest_block = max(sum(map(room_for, block)) for block in self._blocks)

    def expected(self):
        def plain(packed):
            return partial(linear, weight=self._format.unpack(packed, torch.float32))

        return self.train([[plain(packed) for packed in block] for block in self._blocks], recompute=False)

    def streamed(self, ring, *, from_files=False):
        def read(weight):
            self.reads[weight] += 1
            return weight

        def frozen(packed):
            rows, columns = packed[0].shape
            shaped = SimpleNamespace(in_features=columns, out_features=rows, bias=None)
            kept = None if from_files else packed
            return FrozenLinear(shaped, partial(read, packed[0]), self._format, kept, self._tokens, ring)

        return [[frozen(packed) for packed in block] for block in self._blocks]

    def train(self, blocks, *, recompute, steps=STEPS):
        """Returns each step's outputs, and its inputs' gradient."""
        results = []
        for tokens in self._tokens[:steps]:
            hidden = tokens.detach().requires_grad_()
            start = hidden
            for block in blocks:
                hidden = recomputed(run_block, block, hidden) if recompute else run_block(block, hidden)
            results += [hidden.detach(), *torch.autograd.grad(hidden, start, tokens)]
        return results


def run_block(layers, inputs):
    hidden = inputs
    for layer in layers:
        hidden = layer(hidden).tanh()
    return inputs + hidden


def agree(found, expected):
    return all(torch.allclose(ours, theirs, atol=1e-4) for ours, theirs in zip(found, expected, strict=True))


def is_right(seed, card, *, recompute, format=EXACT):
    """Whether a random network gives the plain results through a ring of a random size."""
    network = Network(seed, format)
    expected = network.expected()
    size = network.random.randint(network.largest_layer, 3 * network.largest_block)
    with card:
        found = network.train(network.streamed(Ring(size, card.runtime)), recompute=recompute)
    return agree(found, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_results_are_right_in_any_order_that_the_waits_allow(seed):
    format = FORMATS["int8 weights"] if seed % 3 == 2 else EXACT
    assert is_right(seed, Card(seed), recompute=seed % 2, format=format)


def test_every_wait_is_needed():
    sound = Card(0)
    assert is_right(0, sound, recompute=True)
    assert len(sound.waits) == 4
    for line in sound.waits:
        trials = (is_right(seed, Card(seed, ignored_wait=line), recompute=True) for seed in range(40))
        assert not all(trials), f"ring.py, line {line}"


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_a_ring_of_two_blocks_uploads_each_weight_at_most_twice_in_a_recomputed_step(seed):
    network = Network(seed, blocks=8)
    blocks = network.streamed(Ring(2 * network.largest_block, CPU), from_files=True)
    network.train(blocks, recompute=True, steps=1)
    assert len(network.reads) == sum(map(len, blocks))
    assert set(network.reads.values()) == {1, 2}  # the last layers are still there when the pass turns round


@pytest.mark.parametrize(
    ("upload_time", "staging_time"), [(1, 0.5), (3, 2)], ids=["computing longer", "uploading longer"]
)
def test_uploads_hide_behind_the_computation(upload_time, staging_time):
    network = Network(0, blocks=40)
    with Card(0, upload_time=upload_time, staging_time=staging_time) as card:
        network.train(network.streamed(Ring(2 * network.largest_block, card.runtime)), recompute=True, steps=1)
    shorter, longer = sorted([card.computing, card.uploading])
    assert shorter > 0.4 * longer  # so one after the other, they would take 1.4 times the longer
    assert longer <= card.current_stream().time < 1.12 * longer


@pytest.mark.parametrize("seed", range(3))
def test_it_goes_on_after_an_error_in_mid_pass(seed):
    network = Network(seed)
    expected = network.expected()

    def fail(packed, tokens):
        EXACT.project(packed, tokens)
        raise torch.OutOfMemoryError

    with Card(seed) as card:
        blocks = network.streamed(Ring(2 * network.largest_layer, card.runtime))
        with suppress(torch.OutOfMemoryError):
            network.train([*blocks[:2], [partial(blocks[2][0].with_weight, fail)]], recompute=False)
        found = network.train(blocks, recompute=True)
    assert agree(found, expected)


@pytest.mark.parametrize("seed", range(6))
def test_the_allocator_may_give_out_a_dropped_rings_bytes_at_once(seed):
    weight = torch.ones(256)
    with Card(seed) as card:
        ring = Ring(weight.nbytes, card.runtime)
        with ring.holding("layer", lambda: (weight,)):
            pass
        next_tensor = ring._memory.zero_()
    assert not next_tensor.any()


def test_a_ring_that_was_made_in_inference_mode_trains():
    network = Network(0)
    with torch.inference_mode():
        ring = Ring(2 * network.largest_block, CPU)
    assert agree(network.train(network.streamed(ring), recompute=True), network.expected())


def test_it_refuses_to_be_captured():
    network = Network(0)
    with Card(0) as card:
        blocks = network.streamed(Ring(network.largest_block, card.runtime))
        card.capturing = True
        with pytest.raises(RuntimeError, match="streamed"):
            network.train(blocks, recompute=False)
