"""What the tests share: the oracle, data, and ways to run code on each backend."""
