"""ONNX files and PyTorch modules as workloads; see docs/onnx.md."""

from .front_end import builder, run

__all__ = ["builder", "run"]
