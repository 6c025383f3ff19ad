"""Training blocks and their baselines under the same conditions."""
