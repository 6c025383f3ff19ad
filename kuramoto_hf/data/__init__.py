"""Reading files and datasets as records. Nothing here depends on a model, a task or a training run."""
