"""Everything about LoopGrid Core. A bridge that does not write through to one loads none of it."""
