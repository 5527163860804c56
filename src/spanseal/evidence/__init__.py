"""The evidence format: events, commitments, the Merkle log, the lifecycle and bundles. No I/O."""
