"""Loading a base model and configuring its execution, for training and for inference."""
