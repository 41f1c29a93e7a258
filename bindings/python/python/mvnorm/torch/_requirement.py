"""Importing this refuses an old PyTorch, before another module trips over something that it lacks."""

import torch

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
if VERSION < (2, 11):
    raise ImportError(f"mvnorm.torch needs PyTorch 2.11 or later, and this is {torch.__version__}; upgrade it")
