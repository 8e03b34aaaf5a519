"""Pure planning: which slices travel in which order, and how long a step then takes."""
