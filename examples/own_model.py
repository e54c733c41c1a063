"""A model of your own, from the library's kernels: the blocks of an MLP-Mixer.

python examples/own_model.py
"""

import tapein
from tapein_kernels import gemm, layernorm
from tapein_kernels.network import Network


def mlp(net: Network, x: tapein.Tensor, normed: tapein.Tensor, width: int) -> tapein.Tensor:
    """x + gelu(normed @ up) @ down, along the last axis."""
    size = x.shape[-1]
    wide = net.run("up", gemm, normed, net.weight("up", (size, width), x.dtype), activation="gelu")
    return net.run("down", gemm, wide, net.weight("down", (width, size), x.dtype), residual=x)


def mixer(net: Network, x: tapein.Tensor, blocks: int) -> tapein.Tensor:
    """x is [patches, channels]. One block is simulated, and stands for them all."""
    with net.scope("block", repeat=blocks):
        with net.scope("patches"):
            x = mlp(net, x.T, net.run("norm", layernorm, x).T, 384).T
        net.keep_only(x)
        with net.scope("channels"):
            x = mlp(net, x, net.run("norm", layernorm, x), 3072)
        net.keep_only(x)
    return x


if __name__ == "__main__":
    with tapein.Device("npu16") as dev:
        net = Network(dev)
        mixer(net, dev.random((196, 768), "bf16"), blocks=12)
    print(net.result())
