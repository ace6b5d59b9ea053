"""Tiny random text encoders and tokenizers for FLUX.1 and SD 3."""

import string

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

from tests.models.flow.stock.parts import unsettled

BYTES = sorted(ByteLevel.alphabet())
CLIP_VOCABULARY = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
T5_VOCABULARY = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.ascii_letters, *string.punctuation]
T5_WIDTH = 24


def clip_tokenizer(**options):
    vocabulary = {token: number for number, token in enumerate(CLIP_VOCABULARY)}
    return CLIPTokenizer(vocabulary, [], model_max_length=77, **options)


def clip(kind, width):
    """The published configs name a wrong end token, 2, on which transformers takes the greatest id for the end."""
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": len(CLIP_VOCABULARY), "bos_token_id": 0, "eos_token_id": 2}
    return unsettled(kind(CLIPTextConfig(**sizes, **tokens, num_hidden_layers=2)))


def t5_tokenizer():
    return T5Tokenizer([(token, 0.0) for token in T5_VOCABULARY], extra_ids=0, model_max_length=512)


def t5():
    sizes = {"vocab_size": len(T5_VOCABULARY), "d_model": T5_WIDTH, "d_kv": 4, "d_ff": 16, "num_heads": 2}
    config = T5Config(**sizes, num_layers=2, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    return unsettled(T5EncoderModel(config))
