"""Exact ways to send a gradient in fewer bytes than it has: as `rows`, or as `factors`."""
