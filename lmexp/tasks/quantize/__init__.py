"""The task of quantize.py."""
