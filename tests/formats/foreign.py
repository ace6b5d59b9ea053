"""Files as other programs write them, made from stock modules and the formats' rules. Nothing here uses dreamtune."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import save_file


def flattened(prefix, tree):
    """The tensors of nested dictionaries and lists of modules, named as if they were modules too."""
    if isinstance(tree, torch.Tensor):
        return {prefix: tree.detach().clone(memory_format=torch.contiguous_format)}
    if isinstance(tree, torch.nn.Module):
        tree = tree.state_dict()
    if isinstance(tree, list):
        tree = dict(enumerate(tree))
    return {name: x for key, child in (tree or {}).items() for name, x in flattened(f"{prefix}.{key}", child).items()}


def original_unet(unet):
    """The original code appends block after block to three lists. None is a layer without weights."""

    def resnet(block):
        return {
            "in_layers": [block.norm1, None, block.conv1],
            "emb_layers": [None, block.time_emb_proj],
            "out_layers": [block.norm2, None, None, block.conv2],
            "skip_connection": block.conv_shortcut,
        }

    def blocks(level):
        if not hasattr(level, "attentions"):
            return [[resnet(block)] for block in level.resnets]
        return [[resnet(block), attention] for block, attention in zip(level.resnets, level.attentions, strict=True)]

    inputs = [[unet.conv_in]]
    for level in unet.down_blocks:
        inputs += blocks(level)
        if level.downsamplers:
            inputs.append([{"op": level.downsamplers[0].conv}])
    outputs = []
    for level in unet.up_blocks:
        outputs += blocks(level)
        if level.upsamplers:
            outputs[-1].append({"conv": level.upsamplers[0].conv})
    middle = unet.mid_block
    tree = {
        "time_embed": [unet.time_embedding.linear_1, None, unet.time_embedding.linear_2],
        "input_blocks": inputs,
        "middle_block": [resnet(middle.resnets[0]), middle.attentions[0], resnet(middle.resnets[1])],
        "output_blocks": outputs,
        "out": [unet.conv_norm_out, None, unet.conv_out],
    }
    if hasattr(unet, "add_embedding"):
        tree["label_emb"] = [[unet.add_embedding.linear_1, None, unet.add_embedding.linear_2]]
    return tree


def original_vae(vae):
    def resnet(block):
        same = {name: getattr(block, name) for name in ("norm1", "conv1", "norm2", "conv2")}
        return same | {"nin_shortcut": block.conv_shortcut}

    def convolution(linear):
        return {"weight": linear.weight[:, :, None, None], "bias": linear.bias}

    def half(coder, side, levels):
        (attention,) = coder.mid_block.attentions
        projections = {"q": attention.to_q, "k": attention.to_k, "v": attention.to_v, "proj_out": attention.to_out[0]}
        middle = {
            "block_1": resnet(coder.mid_block.resnets[0]),
            "attn_1": {"norm": attention.group_norm} | {name: convolution(x) for name, x in projections.items()},
            "block_2": resnet(coder.mid_block.resnets[1]),
        }
        trees = []
        for level in levels:
            (resampler,) = getattr(level, f"{side}samplers") or [None]
            trees.append({"block": [resnet(block) for block in level.resnets], f"{side}sample": resampler})
        ends = {"conv_in": coder.conv_in, "norm_out": coder.conv_norm_out, "conv_out": coder.conv_out}
        return ends | {"mid": middle, side: trees}

    return {
        "encoder": half(vae.encoder, "down", vae.encoder.down_blocks),
        "decoder": half(vae.decoder, "up", reversed(vae.decoder.up_blocks)),
        "quant_conv": vae.quant_conv,
        "post_quant_conv": vae.post_quant_conv,
    }


def text_model(encoder):
    return getattr(encoder, "text_model", encoder)


def open_clip(encoder):
    def block(layer):
        attention = layer.self_attn
        stacked = (attention.q_proj, attention.k_proj, attention.v_proj)
        return {
            "ln_1": layer.layer_norm1,
            "attn": {
                "in_proj_weight": torch.cat([linear.weight for linear in stacked]),
                "in_proj_bias": torch.cat([linear.bias for linear in stacked]),
                "out_proj": attention.out_proj,
            },
            "ln_2": layer.layer_norm2,
            "mlp": {"c_fc": layer.mlp.fc1, "c_proj": layer.mlp.fc2},
        }

    text = text_model(encoder)
    tree = {
        "token_embedding": text.embeddings.token_embedding,
        "positional_embedding": text.embeddings.position_embedding.weight,
        "transformer": {"resblocks": [block(layer) for layer in text.encoder.layers]},
        "ln_final": text.final_layer_norm,
    }
    if hasattr(encoder, "text_projection"):
        tree["text_projection"] = encoder.text_projection.weight.T
    return tree


def single_file_tensors(pipeline, kind, *, litter):
    """A pipeline's tensors as the original code names them. `litter` adds what such files hold besides."""
    clip = {"transformer": {"text_model": text_model(pipeline.text_encoder)}}
    if litter:
        clip["transformer"]["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    if kind == "sd15":
        text = flattened("cond_stage_model", clip)
    elif kind == "sdxl":
        text = flattened("conditioner.embedders", [clip, {"model": open_clip(pipeline.text_encoder_2)}])
    else:
        tree = open_clip(pipeline.text_encoder)
        if litter:  # the last block and the projection, which SD 2 does not use
            tree["transformer"]["resblocks"].append(tree["transformer"]["resblocks"][0])
            tree["text_projection"] = torch.eye(pipeline.text_encoder.config.hidden_size)
            tree["logit_scale"] = torch.tensor(4.6)
        text = flattened("cond_stage_model.model", tree)
    tensors = flattened("model.diffusion_model", original_unet(pipeline.unet))
    tensors |= flattened("first_stage_model", original_vae(pipeline.vae)) | text
    if litter:
        tensors |= {"betas": pipeline.scheduler.betas, "alphas_cumprod": pipeline.scheduler.alphas_cumprod}
    return tensors


class PeftLora:
    """A random LoRA of peft's on all the attention layers of an SD 1 pipeline, and the ways to save it."""

    RANK = 2
    ALPHA = 6

    def __init__(self, pipeline):
        self.pipeline = pipeline
        self.layers = {}  # by network and path, in the order of the modules
        generator = torch.Generator().manual_seed(0)
        targets = {
            "unet": ["to_q", "to_k", "to_v", "to_out.0"],
            "text_encoder": ["q_proj", "k_proj", "v_proj", "out_proj"],
        }
        self.configs = {
            part: LoraConfig(r=self.RANK, lora_alpha=self.ALPHA, target_modules=names)
            for part, names in targets.items()
        }
        for part, config in self.configs.items():
            network = inject_adapter_in_model(config, getattr(pipeline, part))
            for path, layer in network.named_modules():
                if hasattr(layer, "lora_A"):
                    for factor in (layer.lora_A, layer.lora_B):
                        factor.default.weight.data.normal_(std=0.1, generator=generator)
                    self.layers[part, path.removeprefix("text_model.")] = layer

    def changes(self):
        """What peft adds to each layer's weight."""
        return {layer_id: layer.get_delta_weight("default").detach() for layer_id, layer in self.layers.items()}

    def save_diffusers(self, folder):
        arguments = {}
        for part, config in self.configs.items():
            arguments[f"{part}_lora_layers"] = get_peft_model_state_dict(getattr(self.pipeline, part))
            arguments[f"{part}_lora_adapter_metadata"] = config.to_dict()
        self.pipeline.save_lora_weights(folder, **arguments)

    def save_kohya(self, file):
        tensors = {}
        for (part, path), layer in self.layers.items():
            name = ("lora_unet_" if part == "unet" else "lora_te_text_model_") + path.replace(".", "_")
            tree = {"lora_down": layer.lora_A.default, "lora_up": layer.lora_B.default}
            tensors |= flattened(name, tree | {"alpha": torch.tensor(self.ALPHA)})
        save_file(tensors, file)

    def save_cloneofsimo(self, stem):
        """Writes STEM.pt, STEM.text_encoder.pt and STEM.safetensors. They have no alpha."""
        lists = {"unet": [], "text_encoder": []}
        tensors = {}
        metadata = {"unet": json.dumps(["CrossAttention", "Attention"]), "text_encoder": json.dumps(["CLIPAttention"])}
        for (part, _), layer in self.layers.items():
            up = layer.lora_B.default.weight.detach() * self.ALPHA / self.RANK
            down = layer.lora_A.default.weight.detach()
            name = f"{part}:{len(lists[part]) // 2}"
            tensors |= {f"{name}:up": up, f"{name}:down": down}
            metadata[f"{name}:rank"] = str(self.RANK)
            lists[part] += [up, down]
        torch.save(lists["unet"], Path(f"{stem}.pt"))
        torch.save(lists["text_encoder"], Path(f"{stem}.text_encoder.pt"))
        save_file(tensors, f"{stem}.safetensors", metadata)
