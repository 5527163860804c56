"""Microsoft Agent Framework: middleware for runs, model calls and tool calls."""
