"""The klein miniature's tokenizer and text encoder."""

import json

import torch
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.trainers import BpeTrainer
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

TEXT_LENGTH = 32  # tokens, of which the chat template takes 12
TEXT_WIDTH = 32
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
CHAT_TEMPLATE = r"""{%- for turn in messages -%}
    {{ "<|im_start|>" ~ turn.role ~ "\n" ~ turn.content ~ "<|im_end|>\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{ "<|im_start|>assistant\n" }}
    {%- if enable_thinking is false -%}
        {{ "<think>\n\n</think>\n\n" }}
    {%- endif -%}
{%- endif -%}
"""


def train_tokenizer(captions: list[str]) -> Qwen2Tokenizer:
    """Returns a byte-level BPE tokenizer with a token for each common word. It spells out any other text."""
    trainer = BpeTrainer(
        min_frequency=len(captions) // 200,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    backend = Qwen2Tokenizer().backend_tokenizer
    backend.train_from_iterator([f"user\n{caption}\nassistant\n\n" for caption in captions], trainer)
    bpe = json.loads(backend.to_str())["model"]
    return Qwen2Tokenizer(
        vocab=bpe["vocab"],
        merges=[tuple(pair) for pair in bpe["merges"]],
        eos_token="<|im_end|>",
        extra_special_tokens=SPECIAL_TOKENS,
        chat_template=CHAT_TEMPLATE,
        model_max_length=TEXT_LENGTH,
    )


def random_text_encoder(tokenizer: Qwen2Tokenizer) -> Qwen3ForCausalLM:
    """Returns a frozen Qwen3 with random weights. The transformer learns to read it as it is."""
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=TEXT_WIDTH,
        num_hidden_layers=28,  # the pipeline reads hidden states 9, 18 and 27
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.07,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    encoder = Qwen3ForCausalLM(config)
    # Embeddings larger than what the layers add keep each word recognisable in every hidden state.
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)
    # Rounded as it will be stored, since the transformer is trained on its exact outputs.
    return encoder.half().float().eval().requires_grad_(False)
