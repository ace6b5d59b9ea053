"""Old commands, run as they were typed."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

import dreamtune
from benchmarks import standins
from dreamtune import DreamtuneError
from dreamtune.cli import main
from dreamtune.models.sources.locate import SHORT_NAMES
from tests.helpers import identical, metrics, photo, relative_error, result, scalars, stock_pipeline

SUBJECT = "--instance_data_dir=photos --instance_prompt='a photo of sks dog' --resolution=64 --output_dir=out"
PRIOR = "--with_prior_preservation --prior_loss_weight=1.0 --class_data_dir=class --class_prompt='a photo of dog'"
POKEMON = Path(__file__).parents[1] / "finetune.yaml"


@pytest.fixture
def old(photos, tiny, listener):
    def run(command):
        names = {
            name: tiny(name.replace("_", "-")).as_posix()
            for name in ("sd15", "sd21_base", "sd21_v", "sdxl")
            if f"{{{name}}}" in command
        }
        return dreamtune.run_script(shlex.split(command.format(**names)), reporter=listener)

    return run


@pytest.fixture
def captioned(photos):
    rows = [json.dumps({"file_name": f"{number}.png", "text": f"image {number}"}) for number in range(4)]
    (photos / "metadata.jsonl").write_text("\n".join(rows))


def run_folder(out):
    return Path(f"{out}.dreamtune")


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir() if not path.name.startswith("."))


def changes(tuned, base):
    """Whether the UNet, the text encoder and the VAE each differ between two pipeline folders."""
    after = stock_pipeline(tuned)
    before = stock_pipeline(base)
    return [
        relative_error(getattr(after, part).parameters(), getattr(before, part).parameters()) > 0
        for part in ("unet", "text_encoder", "vae")
    ]


@pytest.mark.windows
@pytest.mark.slow
def test_sd21_base_dreambooth_with_prior_text_encoder_and_fp16(old, tiny, listener):
    out = old(
        f"train_dreambooth.py --pretrained_model_name_or_path={{sd21_base}} {SUBJECT} {PRIOR} --train_text_encoder "
        "--mixed_precision=fp16 --train_batch_size=1 --learning_rate=2e-6 --lr_scheduler=constant --lr_warmup_steps=0 "
        "--num_class_images=2 --max_train_steps=3 --dataloader_num_workers=1"
    )
    assert listing(out) == ["logs", "model_index.json", "scheduler", "text_encoder", "tokenizer", "unet", "vae"]
    assert changes(out, tiny("sd21-base")) == [True, True, False]
    assert len(listing("class")) == 2
    assert scalars(out / "logs/dreambooth")["loss"] == pytest.approx([row["loss"] for row in metrics(run_folder(out))])
    assert listener.said.count("--dataloader_num_workers") == 1


@pytest.mark.windows
@pytest.mark.slow
def test_sd21_v_dreambooth_with_revision_8_bit_adam_and_checkpoints(old, tiny, listener):
    command = (
        f"--num_cpu_threads_per_process 2 examples\\\\train_dreambooth.py --pretrained_model_name_or_path={{sd21_v}} "
        f"{SUBJECT} {PRIOR} --revision=fp16 --use_8bit_adam --gradient_checkpointing --checkpointing_steps=2 "
        "--checkpoints_total_limit=2 --num_class_images=2 --train_batch_size=1 --mixed_precision=fp16 --max_train_step="
    )
    old(command + "2")
    out = old(command + "6 --resume_from_checkpoint=latest")
    assert "Continuing from step 2" in listener.said
    assert [name for name in listing(out) if "-" in name] == ["checkpoint-4", "checkpoint-6"]
    assert identical(
        *(load_file(out / place / "unet/diffusion_pytorch_model.safetensors") for place in (".", "checkpoint-6"))
    )
    assert stock_pipeline(out).scheduler.config.prediction_type == "v_prediction"
    assert changes(out, tiny("sd21-v")) == [True, False, False]
    with pytest.raises(DreamtuneError, match=r"no checkpoint of step 2\. Its checkpoints are of these steps: 4, 6"):
        old(command + "8 --resume_from_checkpoint=out/checkpoint-2")
    with pytest.raises(DreamtuneError, match="cannot be resumed: it differs in lr"):
        old(command + "8 --resume_from_checkpoint=latest --learning_rate=1e-3")


def test_december_2022_save_steps_writes_whole_pipelines(old):
    out = old(
        f"train_dreambooth.py --pretrained_model_name_or_path=miniature {SUBJECT} --save_steps 1 --use_auth_token"
    )
    assert changes(out / "checkpoint-1", SHORT_NAMES["miniature"]) == [True, False, False]


@pytest.mark.windows
@pytest.mark.slow
def test_cloneofsimos_lora(old, tiny):
    command = (
        f"train_lora_dreambooth.py --pretrained_model_name_or_path={{sd15}} {SUBJECT} --train_text_encoder "
        "--train_batch_size=2 --learning_rate=1e-4 --learning_rate_text=5e-5 --lr_scheduler=constant "
        "--lr_warmup_steps=0 --save_steps=4 --max_train_steps=4"
    )
    out = old(command)
    stems = ["lora_weight", "lora_weight_e1_s4"]
    expected = [stem + suffix for stem in stems for suffix in (".pt", ".text_encoder.pt")]
    assert listing(out) == sorted([*expected, "lora_weight.safetensors", "logs"])
    listed = torch.load(out / "lora_weight.pt")
    named = load_file(out / "lora_weight.safetensors")
    native = result(run_folder(out))
    assert len(listed) == 2 * 144
    # That tool walks the modules in the order in which the UNet registers them.
    unet = stock_pipeline(tiny()).unet
    paths = [
        f"{path}.{inner}"
        for path, module in unet.named_modules()
        for inner, child in module.named_modules()
        if type(module).__name__ in ("Attention", "GEGLU") and isinstance(child, torch.nn.Linear)
    ]
    for index, path in enumerate(paths):
        up = native[f"lora_unet_{path.replace('.', '_')}.lora_up.weight"].half()
        assert torch.equal(listed[2 * index], up)
        assert torch.equal(named[f"unet:{index}:up"], up)
    assert torch.equal(
        named["text_encoder:1:down"],
        native["lora_te_text_model_encoder_layers_0_self_attn_v_proj.lora_down.weight"].half(),
    )
    more = "--resume_unet=out/lora_weight.pt --resume_text_encoder=out/lora_weight.text_encoder.pt --output_dir=more"
    again = old(f"{command} {more} --max_train_steps=1 --learning_rate=1e-9 --learning_rate_text=1e-9")
    assert relative_error(load_file(again / "lora_weight.safetensors").values(), named.values()) < 1e-6


@pytest.mark.parametrize("tool", ["diffusers", "mindone"])
@pytest.mark.windows
@pytest.mark.slow
def test_text_to_image_lora_on_a_local_dataset(old, tiny, listener, captioned, tool):
    out = old(
        "--mixed_precision=fp16 train_text_to_image_lora.py --pretrained_model_name_or_path={sd15} "
        "--dataset_name=photos "
        "--resolution=64 --center_crop --random_flip --train_batch_size=1 --gradient_accumulation_steps=4 "
        "--max_train_steps=2 --learning_rate=1e-04 --max_grad_norm=1 --lr_scheduler=cosine --lr_warmup_steps=0 "
        "--output_dir=out --checkpointing_steps=2 --validation_prompt='a dragon' --num_validation_images=1 --seed=1337 "
        + ("--lora_rank=4 --distributed" if tool == "mindone" else "--dataloader_num_workers=8")
    )
    assert f"of {tool}" in listener.said
    assert listener.rows["Images"].startswith("4 ")
    assert listing(out) == ["checkpoint-2", "logs", "pytorch_lora_weights.safetensors"]
    tensors = load_file(out / "pytorch_lora_weights.safetensors")
    assert len(tensors) == 256
    assert tensors["unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q.lora.up.weight"].any()
    assert f"{sum(map(torch.numel, tensors.values())):,} trainable parameters" in listener.said
    pipeline = stock_pipeline(tiny())
    pipeline.load_lora_weights(out, weight_name="pytorch_lora_weights.safetensors")
    assert sum(hasattr(layer, "lora_A") for layer in pipeline.unet.modules()) == 128
    if tool == "mindone":
        assert listing(out / "logs/validation") == ["epoch0", "epoch1", "epoch2"]
        assert yaml.safe_load((out / "logs/hparams.yml").read_text())["lora_rank"] == 4
    else:
        assert len(scalars(out / "logs/text2image-fine-tune")["train_loss"]) == 2


def test_a_rank_4_lora_on_sd1_has_the_published_size(trainer, tiny):
    from dreamtune.adapters.fresh import fresh_lora

    ours = trainer(model=tiny())
    with torch.device("meta"):
        ours.model.loaded["unet"] = standins.network("unet", standins.configs("sd15")["unet"])
    assert (
        sum(layer.down.numel() + layer.up.numel() for layer in fresh_lora(ours.model, ours.settings).values())
        == 797_184
    )


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (
            f"train_dreambooth_lora_sdxl.py {SUBJECT} --train_text_encoder --output_kohya_format --repeats=2",
            ["pytorch_lora_weights.safetensors", "pytorch_lora_weights_kohya.safetensors"],
        ),
        (
            "train_text_to_image_lora_sdxl.py --train_data_dir=photos --train_text_encoder",
            ["pytorch_lora_weights.safetensors"],
        ),
        ("train_text_to_image_sdxl.py --train_data_dir=photos --use_ema", []),
    ],
)
@pytest.mark.slow
def test_the_sdxl_scripts(old, tiny, captioned, command, files):
    usual = "--resolution=64 --output_dir=out --max_train_steps=2 --learning_rate=1e-3 --mixed_precision=no"
    out = old(f"{command} --pretrained_model_name_or_path={{sdxl}} {usual}")
    assert files or changes(out, tiny("sdxl")) == [True, False, False]
    loaded = []
    for file in files:
        pipeline = stock_pipeline(tiny("sdxl"))
        pipeline.load_lora_weights(out, weight_name=file)
        networks = (pipeline.unet, pipeline.text_encoder, pipeline.text_encoder_2)
        loaded.append(
            [weight for network in networks for name, weight in network.named_parameters() if "lora_" in name]
        )
        assert sum(map(torch.numel, loaded[-1])) == sum(map(torch.numel, load_file(out / files[0]).values()))
        assert relative_error(loaded[-1], loaded[0]) == 0


@pytest.mark.slow
def test_shivams_concepts_are_paired_with_their_own_class_images(old, listener, photos, monkeypatch):
    from dreamtune.data.order import SampleOrder

    concepts = [
        {
            "instance_prompt": f"sks {kind}",
            "class_prompt": kind,
            "instance_data_dir": str(shutil.copytree(photos, kind)),
            "class_data_dir": f"{kind}s",
        }
        for kind in ("star", "circle")
    ]
    Path("concepts.json").write_text(json.dumps(concepts), encoding="utf-16")
    pairs = set()
    original = SampleOrder.samples

    def recording(*args):
        samples = original(*args)
        pairs.add(tuple(sample.caption for sample in samples))
        return samples

    monkeypatch.setattr(SampleOrder, "samples", recording)
    out = old(
        "train_dreambooth.py --pretrained_model_name_or_path=miniature --concepts_list=concepts.json --output_dir=out "
        "--with_prior_preservation --num_class_images=1 --resolution=64 --train_batch_size=1 --save_interval=6 "
        "--save_sample_prompt='sks star' --n_save_sample=2 --save_infer_steps=2 --hub_token=secret"
    )
    assert "of shivam, as it has --concepts_list" in listener.said
    assert pairs == {("sks star", "star"), ("sks circle", "circle")}
    assert listing(out) == ["0", "10", "6"]
    assert listing(out / "10/samples") == listing(out / "6/samples") == ["0.png", "1.png"]
    assert "secret" not in (out / "10/args.json").read_text() + listener.said
    assert changes(out / "10", SHORT_NAMES["miniature"]) == [True, False, False]


@pytest.mark.parametrize("kind", ["sd15", "sdxl"])
@pytest.mark.windows
def test_kohya_with_folders_and_a_config_file(old, photos, tiny, listener, kind):
    shutil.copytree(photos, "img/2_sks dog")
    shutil.copytree(photos, "reg/1_dog")
    Path("img/2_sks dog/0.txt").write_text("sks dog, running")
    Path("prompts.txt").write_text("# a comment\nsks dog --n blurry --w 64 --h 72 --d 3 --s 2 --l 4\n")
    Path("gui.toml").write_text(
        'epoch = 2\nloss_type = "l2"\nclip_skip = 1\nhuber_c = 0.1\nnetwork_args = []\nscale_weight_norms = 0\n'
        "multires_noise_discount = 0.3\n[more]\nnetwork_dim = 2\nunet_lr = 1e-3\ntext_encoder_lr = "
        '[1e-4]\nresolution = "64,64"'
    )
    script = "sdxl_train_network.py" if kind == "sdxl" else "train_network.py"
    out = old(
        "--dynamo_backend no --num_processes 1 --num_machines 1 "
        f"sd-scripts/{script} "
        f"--config_file gui --pretrained_model_name_or_path={{{kind}}} --train_data_dir=img --reg_data_dir=reg "
        "--output_dir=out --output_name='my {{dog}}' --network_module=networks.lora --max_train_epochs=2 --full_bf16 "
        "--max_train_steps=1 --train_batch_size=10 --save_every_n_epochs=1 --save_precision=fp16 --cache_latents "
        "--sample_prompts=prompts.txt --sample_every_n_epochs=2 --xformers --metadata_author=someone --enable_bucket"
    )
    assert listener.rows["Steps"].startswith("4 (2 epochs)")
    assert listener.rows["Captions 1"] == '1 of their own, 4 "sks dog"'
    assert listing(out) == ["my {dog}-000001.safetensors", "my {dog}.safetensors", "sample"]
    assert listing(out / "sample") == ["my {dog}_e000002_00.png"]
    with safe_open(out / "my {dog}.safetensors", "pt") as file:
        assert (file.metadata()["modelspec.author"], file.metadata()["ss_network_alpha"]) == ("someone", "1.0")
        name = "lora_te1" if kind == "sdxl" else "lora_te"
        down = file.get_tensor(f"{name}_text_model_encoder_layers_0_mlp_fc1.lora_down.weight")
        assert (down.shape, down.dtype) == ((2, 16), torch.float16)
        assert 0.2 < down.abs().max() < 0.251
    stock_pipeline(tiny(kind)).load_lora_weights(out, weight_name="my {dog}.safetensors")


@pytest.mark.windows
@pytest.mark.slow
def test_pinkneys_yaml(old, listener, captioned):
    import datasets

    rows = {"image": [photo(seed=seed) for seed in range(4)], "text": list("abcd")}
    datasets.Dataset.from_dict(rows).save_to_disk("pokemon")
    dreamtune.convert("miniature", "base.ckpt", reporter=listener)
    command = f"main.py -t --base '{POKEMON.as_posix()}' --gpus 0,1 --scale_lr False --num_nodes 1"
    command += " --check_val_every_n_epoch 10"
    out = old(f"{command} --finetune_from base.ckpt --max_steps 2 data.params.batch_size=1 data.params.num_workers=2")
    assert out.parent.name == "logs"
    assert out.name.endswith("_finetune")
    assert [row["lr"] for row in metrics(out / ".dreamtune")] == pytest.approx([1e-10, 1e-4])
    assert listing(out / "checkpoints") == ["epoch=000000.ckpt", "last.ckpt"]
    assert len(listing(out / "images/val")) == 2
    first = {name: tensor.clone() for name, tensor in torch.load(out / "checkpoints/last.ckpt")["state_dict"].items()}
    shutil.copy(out / "checkpoints/last.ckpt", "tuned.ckpt")

    assert old(f"main.py -t -r '{out.as_posix()}' --max_steps 4") == out
    assert "Continuing from step 2" in listener.said
    assert torch.load(out / "checkpoints/last.ckpt")["global_step"] == 4

    flat = "model.params.scheduler_config.params.f_start=[1.0] data.params.validation=null"
    after = torch.load(
        old(f"{command} -n again --finetune_from tuned.ckpt --max_steps 1 {flat}") / "checkpoints/last.ckpt"
    )["state_dict"]
    weight = "model.diffusion_model.out.2.weight"
    average = "model_ema.diffusion_modelout2weight"
    decay = (1 + 3) / (10 + 3)
    assert (first["model_ema.num_updates"], after["model_ema.num_updates"]) == (2, 3)
    assert relative_error(after[average] - first[average], (1 - decay) * (after[weight] - first[average])) < 1e-3


def test_the_printed_native_command_gives_the_same_weights(old, listener, captioned):
    out = old(
        "train_text_to_image_lora.py --pretrained_model_name_or_path=miniature --train_data_dir=photos "
        "--output_dir=out "
        "--resolution=64 --train_batch_size=2 --scale_lr --snr_gamma=5 --num_train_epochs=2 --random_flip --rank=2"
    )
    (command,) = [line for line in listener.said.splitlines() if "dreamtune train" in line]
    words = shlex.split(command, posix=sys.platform != "win32")
    main([word.strip('"') for word in words[1:] if not word.strip('"').startswith("--output")])
    assert identical(result(Path("runs/out")), result(run_folder(out)))


def test_what_the_old_tool_left_is_moved_aside_not_overwritten(old, listener):
    for name in (
        "pytorch_lora_weights.safetensors",
        "checkpoint-1/optimizer.bin",
        "checkpoint-best/x",
        "checkpoint-1.zip",
    ):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text("theirs")
    command = f"train_dreambooth_lora.py --pretrained_model_name_or_path=miniature {SUBJECT} --checkpointing_steps=1"
    with pytest.raises(DreamtuneError, match="old tool's optimizer state"):
        old(f"{command} --resume_from_checkpoint=latest")
    out = old(f"{command} --checkpoints_total_limit=1")
    first = (out / "pytorch_lora_weights.safetensors").read_bytes()
    theirs = [path for path in Path().rglob("*") if path.is_file() and path.read_bytes() == b"theirs"]
    assert sorted(path.as_posix() for path in theirs) == [
        "out.dreamtune/previous-1/checkpoint-1/optimizer.bin",
        "out.dreamtune/previous-1/pytorch_lora_weights.safetensors",
        "out/checkpoint-1.zip",
        "out/checkpoint-best/x",
    ]
    assert "checkpoint-1" not in listing(out)
    old(f"{command} --seed=1 --max_train_steps=1")
    assert "checkpoint-2" not in listing(out)
    assert (run_folder(out) / "previous-2/pytorch_lora_weights.safetensors").read_bytes() == first


def test_a_run_never_replaces_what_it_started_from(old):
    command = f"train_dreambooth.py {SUBJECT} --save_interval=1 --pretrained_model_name_or_path="
    old(command + "miniature")
    with pytest.raises(DreamtuneError, match="would replace it"):
        old(command + "out/1")
