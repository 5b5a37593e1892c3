"""Judging a draft model against its target."""
