"""A resumed run keeps the numerics of its checkpoint, whether or not the header states them."""

from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from dreamtune.memory.planner import Planner
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.run.checkpoints import checkpoint_numerics
from dreamtune.run.folder import RunFolder
from dreamtune.tensors.named import save_tensors
from dreamtune.training.state_file import read_numerics, read_state, write_state

NUMERICS = pytest.mark.parametrize(("eight_bit", "bf16_weights"), [(False, False), (True, False), (True, True)])


@NUMERICS
def test_the_header_is_believed_whatever_the_tensors_are_called(tmp_path, eight_bit, bf16_weights):
    run = RunFolder(tmp_path)
    run.checkpoint(1).mkdir(parents=True)
    misleading = {
        "weights/a": torch.ones(2, dtype=torch.float32 if bf16_weights else torch.bfloat16),
        "optimizer/a/exp_avg" if eight_bit else "optimizer/a/state1": torch.ones(2),
    }
    plan = MemoryPlan(eight_bit=eight_bit, bf16_weights=bf16_weights)
    write_state(misleading, run.checkpoint(1) / "state.safetensors", plan)
    assert checkpoint_numerics(run, 1) == (eight_bit, bf16_weights, "none", {})


@NUMERICS
def test_a_runs_numerics_are_stored_and_are_found_in_a_released_checkpoint(train, monkeypatch, eight_bit, bf16_weights):
    pytest.importorskip("bitsandbytes")
    choose = Planner.choose
    numerics = {"eight_bit": eight_bit, "bf16_weights": bf16_weights}
    monkeypatch.setattr(Planner, "choose", lambda *args, **kwargs: replace(choose(*args, **kwargs), **numerics))
    run = RunFolder(train(method="full", precision="bf16", steps=1))
    file = run.checkpoint(1) / "state.safetensors"
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
    assert header["dreamtune.moments"] == ("8-bit" if eight_bit else "fp32")
    assert header["dreamtune.weights"] == ("bf16" if bf16_weights else "fp32")

    state = {name: tensor.clone() for name, tensor in read_state(run.checkpoint(1)).items()}  # the file may be mapped
    save_tensors(state, file, {"dreamtune_format": "1"})
    assert read_numerics(run.checkpoint(1)) is None
    assert checkpoint_numerics(run, 1) == (eight_bit, bf16_weights, "none", {})
