"""The `downslope` command."""
