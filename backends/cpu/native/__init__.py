"""From kernel source to object code, through Numba and LLVM. Only compile processes import this.

Numba's usual pipeline spends its time on generality that kernels do not have: decoding bytecode, rewriting arrays,
counting references, and searching NumPy's overloads for each `+`. Here it gets its IR straight from the syntax tree,
with every operation a call of a primitive, and runs two passes: type inference and lowering.
"""
