"""LoRA files in the layouts of other trainers, and in the one that is written for transformers."""
