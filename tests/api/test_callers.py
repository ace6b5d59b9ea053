"""A Python call neither depends on the caller's torch, nor disturbs it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers
from torch import nn

import dreamtune
from dreamtune.hub.pretrained import load_weights
from dreamtune.models.sources.loading import skeleton
from tests.helpers import identical, result

NARROW = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@contextmanager
def bystander():
    """Whenever this thread builds a network, another builds a layer of its own, which must be as usual."""
    own = threading.current_thread()
    layers = []
    with ThreadPoolExecutor(1) as pool:

        def build_elsewhere(*_):
            if threading.current_thread() is own:
                layers.append(pool.submit(nn.Linear, 2, 2).result())

        with nn.modules.module.register_module_module_registration_hook(build_elsewhere):
            yield
    assert {(layer.weight.device.type, layer.weight.dtype) for layer in layers} == {("cpu", torch.float32)}
    after = nn.Linear(2, 2)
    assert not any(torch.equal(after.weight, layer.weight) for layer in layers)  # nor was the generator wound back


def test_the_callers_modes_play_no_part_and_are_kept(train):
    usual = result(train(output="usual", method="lora"))
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32)
        stack.callback(torch.set_default_device, None)
        stack.callback(setattr, torch.backends.cuda.matmul, "fp32_precision", torch.backends.cuda.matmul.fp32_precision)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"):
            run = train(output="unusual", method="lora")
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
            assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float64, "meta")
    assert identical(result(run), usual)


def test_calls_in_two_threads_give_what_they_give_alone(train, listener):
    def generate(folder):
        options = {"prompt": "a star", "steps": 2, "device": "cpu", "output": folder}
        return dreamtune.sample("miniature", reporter=listener, **options)[0].read_bytes()

    with ThreadPoolExecutor(2) as pool:
        run = pool.submit(train, output="together")
        image = pool.submit(generate, "generated together")
    assert identical(result(run.result()), result(train(output="alone")))
    assert image.result() == generate("generated alone")
    assert "Waiting for the dreamtune call in another thread" in listener.said


def test_training_leaves_the_layers_of_other_threads_alone(train):
    with bystander():
        train(steps=1)


def test_so_does_a_text_encoder_stored_in_half_precision():
    with bystander():
        skeleton("transformers:CLIPTextModelWithProjection", NARROW | {"torch_dtype": "float16"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_does_a_captioner_whose_weights_get_the_types_that_transformers_gives(dtype):
    text = {"model_type": "t5", "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "vocab_size": 8}
    config = transformers.Blip2Config(vision_config=NARROW, qformer_config=NARROW, text_config=text)
    transformers.Blip2ForConditionalGeneration(config).save_pretrained("model")
    kind = transformers.AutoModelForImageTextToText
    with bystander():
        ours = load_weights(kind, "model", dtype).state_dict()
    stock = kind.from_pretrained("model", dtype=dtype).state_dict()
    assert {name: x.dtype for name, x in ours.items()} == {name: x.dtype for name, x in stock.items()}
    assert all(torch.equal(ours[name].to(dtype), stock[name].to(dtype)) for name in stock)
