"""Speech models as decoders. They need the `speech` extra."""
