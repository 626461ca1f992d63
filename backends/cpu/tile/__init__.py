"""The tile library: the words of generated kernels.

A tile is a short vector of one dtype that lives in registers; LLVM splits it over as many as it needs. A tile with one
lane is a value that is the same across a loop's lanes. Each primitive is a Python function that emits LLVM IR.
"""
