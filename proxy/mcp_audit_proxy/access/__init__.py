"""Who is calling, and what they may do. The credential alone decides the namespace."""
