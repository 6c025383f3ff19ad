"""Converting records to the tokenized training and validation examples of a task."""
