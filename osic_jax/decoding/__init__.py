"""Beam search and sampling over a step function. Nothing here knows the model."""
