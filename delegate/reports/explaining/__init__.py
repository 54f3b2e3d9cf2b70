"""Why nodes are on the CPU, and what to fix first."""
