"""wandb and the Hugging Face Hub."""
