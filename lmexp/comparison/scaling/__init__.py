"""Scaling laws: what finished runs say of a larger one, and what one entrant saves in compute over another."""
