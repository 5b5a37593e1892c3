"""Faster ways for a Llama to decode a few tokens. Other modules enter through `choose.py`."""
