"""The evidence for a verdict, and its classification."""
