"""Each family's recomputed step has the plain one's gradient to the bit, and repeats only what it must."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dreamtune.memory.planner import Planner
from dreamtune.models.memory_plan import MemoryPlan, Storage
from tests.models.frozen import STREAMED, loss_and_gradient, stored_as
from tests.work import Work


def savings(trainer):
    """Returns the products that are left out of plain checkpointing, and the names of the blocks that ran."""
    model = trainer.model
    step = trainer.step
    with Work() as unrepeated:
        _, expected = loss_and_gradient(trainer)
    names = {module: name for name, module in model.network(model.source.denoiser).named_modules()}
    ran = []

    def counted(keep):
        model.plan = replace(model.plan, keep_attention_outputs=keep)
        model.recompute(list(names.values()), text=False)
        for weight in step.weights.values():
            weight.grad.zero_()
        with Work() as work:
            for batch in trainer.batcher.batches(0):
                step.accumulate(batch)
        assert torch.equal(torch.cat([weight.grad.flatten() for weight in step.weights.values()]), expected)
        return work

    def plainly(block, *inputs, **_):
        ran.append(names[block])
        return checkpoint(block, *inputs, use_reentrant=False)

    with patch("dreamtune.runtime.blocks.recomputed", plainly):
        plain = counted(keep=False)
    lean = counted(keep=False)
    kept = counted(keep=True)
    assert lean.attentions == plain.attentions > kept.attentions == unrepeated.attentions
    assert kept.products == lean.products
    return plain.products - lean.products, ran


def last_projections(family, block):
    """Returns how many of a block's linear layers only add to its outputs."""
    if family == "z_image":  # it normalises them first
        return 0
    if family == "flux3":  # attention and the feed-forward layer run side by side
        return 2
    if (family, block) == ("sd35", "transformer_blocks.1"):  # the last block returns no text
        return 1
    has_two_streams = family in ("klein", "flux1", "sd35", "qwen_image", "qwen_image_edit")
    return 2 if has_two_streams and block.startswith("transformer_blocks") else 1


@pytest.mark.slow
def test_each_family_leaves_out_its_last_projections(trainer, options, family):
    left_out, ran = savings(trainer(**options))
    assert left_out == sum(last_projections(family, block) for block in ran), ran


@pytest.mark.slow
@pytest.mark.parametrize("family", ["krea2"])
@pytest.mark.parametrize(
    ("changes", "storage", "lean_blocks"),
    [
        ({"method": "lokr"}, Storage(), "text_fusion|transformer_blocks"),
        ({}, STREAMED, "text_fusion|transformer_blocks"),
        ({"method": "dora"}, Storage(), "none"),  # the magnitudes' gradient reads the outputs
        ({"layers": "all"}, Storage(), "text_fusion"),  # so does that of a gate that learns, which these lack
    ],
    ids=["lokr", "streamed", "dora", "modulation"],
)
def test_what_is_left_out_follows_the_adapter(trainer, options, family, changes, storage, lean_blocks):
    with stored_as(storage):
        left_out, ran = savings(trainer(**options | changes))
    assert left_out == sum(bool(re.match(lean_blocks, block)) for block in ran)
    assert any(block.startswith("text_fusion") for block in ran)


@pytest.mark.slow
def test_sdxl_leaves_out_the_end_of_each_feed_forward_layer(trainer, tiny):
    left_out, ran = savings(trainer(model=tiny("sdxl"), layers="transformer"))
    assert left_out == sum("transformer_blocks" in block for block in ran)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["klein"])
def test_attention_in_chunks_is_kept_too(trainer, options, family):
    """Its text alone has the 512 positions from which a CPU in bf16 attends so."""
    with patch.object(Planner, "choose", return_value=MemoryPlan(micro_batch=3)):  # which keeps no probabilities
        left_out, ran = savings(trainer(**options, precision="bf16"))
    assert left_out == sum(last_projections(family, block) for block in ran)
