"""The tasks of evaluate.py."""
