"""The optional packages, and the extra of `pyproject.toml` that installs each."""

import importlib.util

from sim_engine.base.errors import InputError

EXTRA_OF = {
    "distributed": "cluster",
    "huggingface_hub": "models",
    "matplotlib": "report",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "optuna": "search",
    "plotly": "report",
    "safetensors": "models",
    "scipy": "calibrate",
    "tokenizers": "models",
    "torch": "torch",
    "transformers": "models",
}


def missing_package(user: str, package: str) -> InputError:
    return InputError(f"{user} needs the package {package}. Run: pip install 'tapein[{EXTRA_OF[package]}]'")


def require(user: str, *packages: str) -> None:
    """Refuse what `user` names unless `packages` are installed. None is imported, since that can take seconds."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise missing_package(user, package)
