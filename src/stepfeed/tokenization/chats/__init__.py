"""Conversations -> tokens, with the loss on what the assistant generates."""
