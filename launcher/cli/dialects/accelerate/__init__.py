"""The dialect for `launch accelerate`, which runs the command line and the config file of accelerate 1.16.

flags.py lists accelerate's flags. settings.py merges them with the config file. translation.py turns those settings
into launch's options, and variables.py into the environment variables that the script's `Accelerator` reads.
"""

from .flags import FLAGS
from .translation import translate

__all__ = ["FLAGS", "translate"]
