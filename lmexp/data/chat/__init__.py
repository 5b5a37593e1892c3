"""Conversations: their shapes in files, and their way through a chat template."""
