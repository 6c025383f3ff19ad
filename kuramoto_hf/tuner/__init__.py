"""Kuramoto blocks as a PEFT method."""
