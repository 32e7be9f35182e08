"""A folder for an agent to work in: snapshots of it, and tools that read and change it."""
