"""What all GPU back ends share: tiles spread over threads, and the LLVM that works on them."""
