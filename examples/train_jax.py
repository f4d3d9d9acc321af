"""Data-parallel linear regression: tracker run -n 2 -- python examples/train_jax.py"""

import jax
import numpy

import worker.jax

group = worker.jax.initialize()

devices = jax.local_device_count()
features = numpy.random.default_rng(group.rank).normal(size=(devices, 256, 3))
targets = features @ numpy.array([1.0, 2.0, 3.0])


def step(weights: jax.Array, features: jax.Array, targets: jax.Array) -> jax.Array:
    gradient = jax.grad(lambda weights: ((features @ weights - targets) ** 2).mean())(weights)
    return weights - 0.2 * jax.lax.psum(gradient, "devices") / jax.device_count()


parallel_step = jax.pmap(step, axis_name="devices")
weights = numpy.zeros((devices, 3))
for _ in range(40):
    weights = parallel_step(weights, features, targets)
print("weights", numpy.asarray(weights.addressable_shards[0].data).ravel().round(3))
