import ctypes
from importlib.metadata import version


def visible_gpus() -> int:
    """Counts GPUs as torch would. It asks the driver, so the launcher need not import torch."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed or version("torch").endswith("+cpu") else count.value
