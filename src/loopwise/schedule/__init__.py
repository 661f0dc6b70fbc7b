"""From lowered tensors to a `Program`: fusion, layout, tiling, weight packing and the arena."""
