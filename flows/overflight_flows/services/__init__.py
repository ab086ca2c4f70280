"""The servers of a workspace, all on loopback."""
