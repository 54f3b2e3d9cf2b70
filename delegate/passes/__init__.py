"""Shape inference, constant folding, fusion and layout propagation."""
