"""The hooks of coding agents. Each event is a new process, so these modules import little and speak HTTP themselves."""
