"""Trajectories of the blocks, basin maps, and their plots."""
