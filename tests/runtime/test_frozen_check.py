"""The check finds the layers that quantising harms. It is judged by plain torch, on batches that it has not seen."""

import math
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import nn
from torch.nn.functional import cosine_similarity, linear
from torch.utils.checkpoint import checkpoint

from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.frozen.check import BATCHES, check
from dreamtune.runtime.frozen.formats import EXACT, FORMATS
from dreamtune.runtime.frozen.harm import measuring
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import room_for
from tests.helpers import photo

WIDTH = 64
DEPTH = 6


class Network:
    """Residual blocks, each with a layer for the tokens and one for a condition, before which nothing learns.

    A layer with an outlier has one huge column of weights, which meets an input that is always zero.
    """

    def __init__(self, *outliers, recomputed=False):
        generator = torch.Generator().manual_seed(0)
        self.weights = {}
        self.layers = {}
        for path in (f"{kind}{depth}" for depth in range(DEPTH) for kind in ("tokens", "condition")):
            weight = torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH**0.5
            if path in outliers:
                weight[:, 0] *= 1000
            self.weights[path] = weight
            sizes = nn.Linear(WIDTH, WIDTH, bias=False, device="meta")
            self.layers[path] = FrozenLinear(sizes, weight.detach, EXACT, None, weight)
        self.recomputed = recomputed
        self.passes = 0

    def gradient(self, seed, layers=None):
        self.passes += 1
        layers = layers or self.layers
        hidden, condition, target = torch.randn(3, 40, WIDTH, generator=torch.Generator().manual_seed(seed))
        gains = torch.ones(DEPTH, WIDTH, requires_grad=True)
        mask = torch.arange(WIDTH) > 0

        def block(depth, hidden):
            inputs = hidden * gains[depth] * mask
            return hidden + (layers[f"tokens{depth}"](inputs) + layers[f"condition{depth}"](condition * mask)).tanh()

        for depth in range(DEPTH):
            hidden = checkpoint(block, depth, hidden, use_reentrant=False) if self.recomputed else block(depth, hidden)
        (hidden - target).square().mean().backward()
        return gains.grad.flatten()

    def check(self, name="int8", extra_bytes=math.inf):
        gradients = [partial(self.gradient, seed) for seed in range(BATCHES)]
        return check(self.layers, name, gradients, extra_bytes, Reporter())

    def cosine(self, name, exceptions, seeds=range(10, 14)):
        for path, layer in self.layers.items():
            layer.format = FORMATS[exceptions.get(path, name)]
        plain = {path: partial(linear, weight=weight) for path, weight in self.weights.items()}
        return fmean(cosine_similarity(self.gradient(seed), self.gradient(seed, plain), dim=0) for seed in seeds)

    def size(self, name, exceptions):
        return sum(room_for(FORMATS[exceptions.get(path, name)].pack(weight)) for path, weight in self.weights.items())


def test_a_network_that_does_not_suffer_takes_one_try():
    network = Network()
    verdict = network.check()
    assert (verdict.exceptions, verdict.layers, network.passes) == ({}, 2 * DEPTH, 2 * BATCHES)
    assert verdict.cosine == pytest.approx(network.cosine("int8", {}, range(BATCHES)), abs=1e-5)


def test_only_the_layers_with_outliers_are_promoted():
    network = Network("tokens1", "condition4")
    verdict = network.check()
    assert verdict.exceptions == {"tokens1": "exact", "condition4": "exact"}
    assert network.cosine("int8", {}) < 0.95
    assert network.cosine("int8", verdict.exceptions) > 0.99


def test_nf4_grows_no_more_than_it_may_and_tells_its_true_cosine():
    network = Network()
    plain_size = network.size("nf4", {})
    extra_bytes = (network.size("int8", {}) - plain_size) / 2
    verdict = network.check("nf4", extra_bytes)
    assert 0 < network.size("nf4", verdict.exceptions) - plain_size <= extra_bytes
    assert verdict.cosine == pytest.approx(network.cosine("nf4", verdict.exceptions, range(BATCHES)), abs=1e-5)
    assert network.cosine("nf4", {}) < network.cosine("nf4", verdict.exceptions) < 0.99


def test_a_recomputed_block_counts_once():
    harms = []
    for network in (Network(), Network(recomputed=True)):
        with measuring(network.layers, [FORMATS["int8"]]) as measurements:
            network.gradient(0)
        harms.append(torch.cat([measurement.harms() for measurement in measurements]))
    assert harms[0].all()
    torch.testing.assert_close(harms[1], harms[0], rtol=1e-5, atol=0)


def test_a_gradient_that_is_not_finite_fails(monkeypatch):
    network = Network()
    int8 = FORMATS["int8"]
    project = int8.project
    poisoned = int8.pack(network.weights["tokens2"])[0]

    def overflowing(packed, tokens):
        return project(packed, tokens) * (math.nan if torch.equal(packed[0], poisoned) else 1)

    monkeypatch.setitem(vars(int8), "project", overflowing)
    verdict = network.check()
    assert list(verdict.exceptions) == ["tokens2"]
    assert verdict.cosine > 0.99


def test_without_an_exact_gradient_there_is_no_cosine():
    verdict = check(Network().layers, "int8", [partial(torch.zeros, 3)], math.inf, Reporter())
    assert math.isnan(verdict.cosine)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dinov2-labels", "vit-labels"])
def test_checked_int8_keeps_the_gradient_of_a_pretrained_model(case, monkeypatch):
    from benchmarks import gradients

    name, task = gradients.CASES[case]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{name} is not cached, and the Hub cannot be reached: {error}")
    monkeypatch.setitem(gradients.CASES, case, (folder, task))
    photos = [Path(f"{number}.png") for number in range(BATCHES + 2)]
    for number, path in enumerate(photos):
        photo((224, 224), number).save(path)
    learner = gradients.load(case, torch.float32, photos, unseen=2)
    reference = learner.unseen_gradients("exact", {})
    assert 0.99 <= fmean(learner.cosines(reference, "int8", learner.checked("int8").exceptions)) < 1 - 1e-5
