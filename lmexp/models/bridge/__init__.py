"""Causal models that lmexp has no code for, run by transformers. Only these modules import it."""
