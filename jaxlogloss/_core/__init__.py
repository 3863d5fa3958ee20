"""Tracing users' functions, the bad-input policy, and tree arithmetic."""
