"""What a way to train costs a language model in loss."""
