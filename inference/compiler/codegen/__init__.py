"""From a graph to LLVM IR: the order of the loops, their buffers and their instructions."""
