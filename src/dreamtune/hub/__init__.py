"""The Hugging Face Hub and its libraries."""
