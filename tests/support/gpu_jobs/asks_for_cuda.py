"""A module to preload. Like many a library, it asks for CUDA as it is imported."""

import torch

IS_AVAILABLE = torch.cuda.is_available()
