"""The looped transformer: the model, fixed-point iteration, and checkpoint formats."""
