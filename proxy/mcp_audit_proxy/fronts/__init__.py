"""The sides that clients see: bytes in, frames out."""
