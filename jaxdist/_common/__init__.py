"""The contracts with the user's loss and with a transformation's state, and small helpers."""
