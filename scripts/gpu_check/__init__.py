"""The parts of check_gpu.py. They import only the standard library, as they unpack the wheels."""
