"""Answers about a loss and a learning rate."""
