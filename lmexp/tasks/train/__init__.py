"""The tasks of train.py."""
