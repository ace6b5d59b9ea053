"""What is said of a machine that is not as it should be."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.progress.console import reporting
from dreamtune.runtime import device
from dreamtune.runtime import installation as health


@pytest.fixture
def card(tmp_path, monkeypatch):
    """A driver that reports a card, beside a PyTorch built without CUDA."""
    if os.name == "nt":
        pytest.skip("the stand-in for nvidia-smi is a shell script")

    def install(line):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'")
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    return install


@pytest.mark.windows
def test_a_sound_installation(listener):
    assert dreamtune.doctor(reporter=listener) == []
    assert torch.__version__.partition("+")[0] in listener.rows["Versions"]
    assert listener.rows["Precisions"].startswith("fp32")
    assert listener.rows["8-bit Adam"] == "works"


@pytest.mark.parametrize(
    ("line", "build"), [("NVIDIA GeForce RTX 3060, 8.6", "cu130"), ("NVIDIA GeForce GTX 1070, 6.1", "cu126")]
)
def test_a_cpu_only_torch_beside_an_nvidia_card(card, listener, train, monkeypatch, line, build):
    card(line)
    (problem,) = dreamtune.doctor(reporter=listener)
    assert line.partition(",")[0] in problem
    assert problem.endswith(build)
    with pytest.raises(DreamtuneError) as refusal:
        train(device="auto")
    assert problem in str(refusal.value)
    assert "--device cpu" in str(refusal.value)
    assert (train(device="cpu", steps=1) / "lora.safetensors").stat().st_size > 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert health.idle_card_problem() is None


def test_a_broken_8_bit_optimizer_is_found_before_any_weights_load(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.optim", None)
    monkeypatch.setattr("dreamtune.models.model.load_network", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(DreamtuneError, match=r"pip install --upgrade bitsandbytes\. The cause: .*bitsandbytes\.optim"):
        train(optimizer="adamw8bit")


@pytest.mark.parametrize(
    ("name", "major", "precision"),
    [
        ("NVIDIA GeForce RTX 3060", 8, "bf16"),
        ("NVIDIA GeForce RTX 2060", 7, "fp16"),
        ("Tesla T4", 7, "fp16"),
        ("NVIDIA GeForce GTX 1660 SUPER", 7, "fp32"),
        ("NVIDIA GeForce GTX 1080", 6, "fp32"),
    ],
)
def test_each_card_gets_its_fastest_safe_precision(monkeypatch, name, major, precision):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or major >= 8
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, major=major))
    assert device._fastest_safe(torch.device("cuda")) == precision


def test_a_full_paging_file_is_put_into_words():
    error = OSError("error loading a DLL")
    error.winerror = 1455
    with pytest.raises(DreamtuneError, match="paging file"), reporting(None):
        raise error


def test_the_drivers_version_is_reported(card, listener):
    card("581.29")
    dreamtune.doctor(reporter=listener)
    assert listener.rows["Device"].endswith("NVIDIA driver 581.29")
