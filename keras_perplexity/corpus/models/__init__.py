"""Runs the user's model, so that each window gets the output that it would get alone and unpadded.

language_model   the way in: takes a model through the steps below
adapters/        ask each kind of model what it is, call it, and split off its output layer
outputs          reads what a model returns
checks           refuse a model that cannot give a right figure
heads            turn hidden states into predictions
feeder           runs a batch in as few calls as keep each window's output
runtimes/        inference mode and compilation, for each framework
"""
