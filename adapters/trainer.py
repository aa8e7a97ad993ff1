"""Tunix's trainer, with the one option that no release of it has."""

from collections.abc import Iterator
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from tunix.sft import peft_trainer


class PeftTrainer(peft_trainer.PeftTrainer):
    """With `skip_sharding_optimizer`, the optimizer is laid out like the parameters at once, and Tunix leaves it so.

    Tunix's own re-sharding does nothing under `jax.set_mesh`, which costs a second compile. Under `with mesh:` it takes
    logical axes such as `norm` for mesh axes, and fails.
    """

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        training_config: peft_trainer.TrainingConfig,
        *args: Any,
        skip_sharding_optimizer: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, optimizer, training_config, *args, **kwargs)
        self.skip_sharding_optimizer = skip_sharding_optimizer
        if skip_sharding_optimizer:
            for variable, sharding in optimizer_shardings(self.model, self.optimizer):
                variable.set_raw_value(jax.device_put(variable.get_raw_value(), sharding))

    def _shard_optimizer(self, mesh: Mesh) -> None:
        if not self.skip_sharding_optimizer:
            super()._shard_optimizer(mesh)


def optimizer_shardings(model: nnx.Module, optimizer: nnx.Optimizer) -> Iterator[tuple[nnx.Variable, Sharding]]:
    """Each variable of the optimizer, and where it belongs. Nothing if the model is on no mesh."""
    parameters = dict(nnx.to_flat_state(nnx.state(model, optimizer.wrt)))
    shardings = {path: variable.get_raw_value().sharding for path, variable in parameters.items()}
    meshes = [sharding.mesh for sharding in shardings.values() if isinstance(sharding, NamedSharding)]
    for path, variable in nnx.to_flat_state(nnx.state(optimizer)) if meshes else ():
        # A moment's path ends in its parameter's. All else, such as the step counters, is replicated.
        owner = next((path[i:] for i in range(len(path)) if path[i:] in parameters), None)
        follows = owner is not None and parameters[owner].shape == variable.shape
        yield variable, shardings[owner] if owner and follows else NamedSharding(meshes[0], PartitionSpec())
