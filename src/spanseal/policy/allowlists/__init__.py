"""The CEL functions for paths, URLs and shell lines. Each raises when in doubt, which denies the call."""
