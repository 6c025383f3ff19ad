"""Infrastructure used by both packages. No module here imports peft or `kuramoto_hf`."""
