"""JAX: `jit` of `vmap` of `grad`, on a translation of an `nn.Sequential` with channels last."""

import numpy as np
import torch
from torch import nn

from . import Call, NotApplicable

LAYERS = (nn.Linear, nn.Conv2d, nn.ReLU, nn.MaxPool2d, nn.Flatten)
TO_JAX = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}  # weights are (in, out) and (height, width, in, out)


def jit_vmap_grad(work, quantity):
    if not all(isinstance(layer, LAYERS) for layer in work.model.children()):
        raise NotApplicable
    import jax
    import jax.numpy as jnp

    def apply(name, layer, weights, x):
        weight, bias = weights.get(f"{name}.weight"), weights.get(f"{name}.bias")
        match layer:
            case nn.Linear():
                return x @ weight + bias
            case nn.Conv2d():
                layout = "NHWC", "HWIO", "NHWC"
                return (
                    jax.lax.conv_general_dilated(x[None], weight, (1, 1), "SAME", None, None, layout)[0]
                    + bias
                )
            case nn.ReLU():
                return jax.nn.relu(x)
            case nn.MaxPool2d():
                return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (2, 2, 1), (2, 2, 1), "VALID")
            case nn.Flatten():
                return x.transpose(2, 0, 1).ravel()

    def loss(weights, x, target):
        for name, layer in work.model.named_children():
            x = apply(name, layer, weights, x)
        return -jax.nn.log_softmax(x)[target]

    @jax.jit
    def compute(weights, inputs, targets):
        stacks = jax.vmap(jax.grad(loss), in_axes=(None, 0, 0))(weights, inputs, targets)
        matrices = [stack.reshape(len(stack), -1) for stack in stacks.values()]
        match quantity:
            case "norms":
                return jnp.sqrt(sum(jnp.square(s).sum(range(1, s.ndim)) for s in stacks.values()))
            case "second_moment":
                return {name: jnp.square(stack).mean(0) for name, stack in stacks.items()}
            case "gram":
                return sum(matrix @ matrix.T for matrix in matrices)
        return stacks

    def read(result):
        if not isinstance(result, dict):
            return torch.from_dlpack(result)
        tree = {}
        for name, array in result.items():
            order = TO_JAX[weights[name].ndim]
            lead = array.ndim - len(order)
            tree[name] = torch.from_dlpack(array).permute(*range(lead), *(np.argsort(order) + lead))
        return tree

    def put(tensor):
        return jax.device_put(tensor.detach().cpu().contiguous().numpy(), jax.devices(tensor.device.type)[0])

    weights = {name: put(p.permute(TO_JAX[p.ndim])) for name, p in work.model.named_parameters()}
    inputs, targets = put(work.inputs.movedim(1, -1)), put(work.targets.int())
    program = compute.lower(weights, inputs, targets).compile()
    sizes = program.memory_analysis()
    peak = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    return Call(lambda: jax.block_until_ready(program(weights, inputs, targets)), read=read, peak_bytes=peak)
