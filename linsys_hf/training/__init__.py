"""Training a looped transformer on systems that are sampled during training."""
