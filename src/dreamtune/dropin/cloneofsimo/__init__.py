"""cloneofsimo's lora."""
