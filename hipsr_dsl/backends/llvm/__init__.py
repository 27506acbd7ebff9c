"""Writing and compiling LLVM IR, for every back end."""
