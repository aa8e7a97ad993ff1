"""Prints the FLOP/s of the best large matrix product among XLA, PyTorch and NumPy. The argument is the dtype.

A second figure is what that library keeps up for some seconds. It is lower where other machines share the cores.
"""

import functools
import math
import sys
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import torch

SIZE, SUSTAINED_SECONDS = 2048, 8


def main() -> None:
    dtype, values = sys.argv[1], np.random.default_rng(0).random((SIZE, SIZE), np.float32)
    ours, theirs = jnp.asarray(values, dtype), torch.tensor(values).to(getattr(torch, dtype))
    product = jax.jit(functools.partial(jnp.matmul, preferred_element_type=jnp.float32))
    runs = [lambda: product(ours, ours).block_until_ready(), lambda: theirs @ theirs]
    runs += [lambda: values @ values] * (dtype == "float32")
    seconds = {run: min(timeit.repeat(run, number=1, repeat=8)) for run in runs}
    fastest = min(seconds, key=seconds.__getitem__)
    count = math.ceil(SUSTAINED_SECONDS / seconds[fastest])
    print(2 * SIZE**3 / seconds[fastest], 2 * SIZE**3 * count / timeit.timeit(fastest, number=count))


if __name__ == "__main__":
    main()
