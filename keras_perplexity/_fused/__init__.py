"""From hidden states to losses, without building the logits."""
