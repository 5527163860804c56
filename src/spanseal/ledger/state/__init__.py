"""The gate's working state, one store for each kind. None of it is evidence: the signed events decide."""
