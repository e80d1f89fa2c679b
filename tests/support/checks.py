"""What tests need to know of the calls with which `evaluate_corpus` checks a model."""

CHECK_LENGTH = 6
"""No such call is longer than this, so tests can tell them from the calls that score."""
