"""What the agent's side and the gate say to each other: plain data, and the one interface that takes it."""
