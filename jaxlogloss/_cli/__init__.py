"""The command line. It computes with the public interface only."""
