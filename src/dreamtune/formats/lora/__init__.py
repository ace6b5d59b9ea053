"""LoRA files in kohya's, diffusers' and cloneofsimo's layouts."""
