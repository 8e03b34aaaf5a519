"""The transport: the only code that moves tensors between ranks. Nothing here is public."""
