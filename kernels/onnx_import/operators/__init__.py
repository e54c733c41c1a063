"""A small function for each operator. `registry.operator` says how to write one."""

from . import elementwise, images, indexing, normalising, products, reducing, resize, views
from .registry import OPERATORS, Call, Operator, operator

__all__ = [
    "OPERATORS",
    "Call",
    "Operator",
    "elementwise",
    "images",
    "indexing",
    "normalising",
    "operator",
    "products",
    "reducing",
    "resize",
    "views",
]
