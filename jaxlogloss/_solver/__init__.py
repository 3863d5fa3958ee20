"""One run of descent."""
