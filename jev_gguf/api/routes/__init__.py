"""Protocol-independent route handlers."""
