"""From a batch, as users hold it, to a loss and a weight for each token."""
