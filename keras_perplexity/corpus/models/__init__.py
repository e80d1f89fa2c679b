"""Runs the models that users pass, after checking that they can give a right figure."""
