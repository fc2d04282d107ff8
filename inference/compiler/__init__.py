"""From a torch function of one chain to machine code that runs one chain in each SIMD lane."""
