"""Contenders whose loop is a framework's own: its DDP, and gradwire's adapter."""
