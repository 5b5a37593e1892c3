"""LoRA: small trained layers around frozen ones."""
