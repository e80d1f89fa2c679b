"""Perplexity of whole corpora."""
