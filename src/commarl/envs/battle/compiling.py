"""Numba decorators for the simulator's inlined functions."""

from commarl.runtime.jit import jit_kernel

# For a function that allocates no array. Reference counting of its arguments would cost more than the function.
jit_inline = jit_kernel(forceinline=True, _nrt=False)

# For a game rule, whose result does not need to be correctly rounded.
jit_fastmath = jit_kernel(forceinline=True, _nrt=False, fastmath={"nnan", "nsz", "arcp", "contract"})
