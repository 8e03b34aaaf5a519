"""The rules. Each takes a `Context` and yields findings, and `diagnosis` runs them all."""
