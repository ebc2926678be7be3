"""On PYTHONPATH, gives every process as many simulated GPUs as SIMULATED_GPUS says.

Another sitecustomize can do the same with these lines. support/simulated_cuda has the details.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from support.simulated_cuda import simulate_from_environment

simulate_from_environment()
