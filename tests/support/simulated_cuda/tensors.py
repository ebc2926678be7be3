"""Tensors on a simulated GPU, and what torch's operations and Triton's kernels do with them."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from support.simulated_cuda import int4, runtime

aten = torch.ops.aten
_MATMULS = {aten.mm, aten.addmm, aten.bmm}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceTensor(torch.Tensor):
    """To torch it is on `cuda`. Its `host_values` are a CPU tensor from the GPU's allocator."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, gpu):
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(),
            dtype=values.dtype, device=torch.device("cuda", gpu.index),
        )  # fmt: skip
        self.host_values, self.gpu = values, gpu
        return self

    def __repr__(self):
        return f"{self.host_values} on {self.device}"

    def data_ptr(self):
        return self.host_values.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        """All streams run in one order, so memory is never reused too early."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op is aten.copy_.default:
            return copy(*args, **kwargs)
        gpu = _common_gpu(op, args, kwargs)
        if op is aten._to_copy.default:
            return _to_copy(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            op(*_unwrap(args), **kwargs)
            return return_and_correct_aliasing(op, args, kwargs, args[0])
        if op.is_view:
            return tree_map_only(torch.Tensor, lambda x: cls(x, gpu), op(*_unwrap(args), **kwargs))
        if _reads_back(op, args, kwargs):
            runtime.machine.wait(gpu)
        if op.overloadpacket in _MATMULS:
            runtime.machine.use_cublas(gpu)
        if op._schema.is_mutable:
            runtime.machine.launch(gpu, _on_cpu(op), *_unwrap(args), **_unwrap(kwargs))
            written = [x for x in op._schema.arguments if x.is_out]
            outputs = tuple(kwargs[x.name] for x in written) or args[:1]
            return outputs[0] if len(outputs) == 1 else outputs
        if (device := kwargs.get("device")) and device.type != "cuda":  # such as new_zeros
            return op(*_unwrap(args), **kwargs)
        return compute(runtime.machine.gpu(device or gpu), op, args, kwargs)


def compute(gpu, op, args, kwargs):
    """Runs an operation that gives new tensors."""
    machine, function = runtime.machine, _on_cpu(op)
    args, kwargs = _unwrap((args, kwargs))
    is_empty, capturing = "empty" in op.name(), machine.stream(gpu).graph
    if is_empty or capturing:  # only the shapes are needed now
        shapes = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        results = function(*shapes[0], **_with_device(op, shapes[1], "meta"))
    else:
        results = function(*args, **_with_device(op, kwargs, "cpu"))
    outputs = tree_map_only(torch.Tensor, lambda x: machine.allocate(gpu, x), results)

    def run(outputs, args, kwargs):
        values = function(*args, **_with_device(op, kwargs, "cpu")) if capturing else results
        for output, value in zip(tree_leaves(outputs), tree_leaves(values), strict=True):
            if isinstance(output, torch.Tensor):
                output.copy_(value)

    if not is_empty:
        machine.launch(gpu, run, outputs, args, kwargs)
    return tree_map_only(torch.Tensor, lambda x: DeviceTensor(x, gpu), outputs)


def copy(destination, source, non_blocking=False):
    machine = runtime.machine
    on_device = [x for x in (destination, source) if isinstance(x, DeviceTensor)]
    gpu, (to, values) = on_device[0].gpu, _unwrap((destination, source))
    if len(on_device) == 2:
        machine.launch(gpu, torch.Tensor.copy_, to, values)
        return destination
    is_upload = destination is on_device[0]
    if not non_blocking or not is_pinned(source if is_upload else destination):
        machine.forbid_in_capture()
        if not (non_blocking and is_upload):  # CUDA stages an upload from pageable memory
            machine.wait(gpu)
        to.copy_(values)
        return destination

    def upload(to, values):
        def check():
            if not torch.equal(_bytes(values), sent):
                raise RuntimeError("pinned memory was changed before the GPU had read it")

        to.copy_(values)
        sent = _bytes(values)
        machine.counts["uploads"] += 1
        gpu.start_transfer(check)

    def download(to, values):
        snapshot = values.clone()
        gpu.start_transfer(lambda: to.copy_(snapshot))

    machine.launch(gpu, upload if is_upload else download, to, values)
    return destination


def launch_kernel(run, *args, **kwargs):
    """`run` is the interpreter's."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not any(isinstance(x, DeviceTensor) for x in tensors):
        return run(*args, **kwargs)
    gpu = runtime.machine.open_context()  # Triton launches on the thread's current device
    if not all(x.gpu is gpu if isinstance(x, DeviceTensor) else is_pinned(x) for x in tensors):
        raise ValueError(f"a pointer argument cannot be accessed from cuda:{gpu.index}")
    if runtime.machine.runs_kernels:
        runtime.machine.launch(gpu, run, *_unwrap(args), **_unwrap(kwargs))


def mark_pinned(x):
    x.untyped_storage().pinned = True
    return x


def is_pinned(x):
    return not isinstance(x, DeviceTensor) and hasattr(x.untyped_storage(), "pinned")


def _to_copy(source, device=None, dtype=None, non_blocking=False, **options):
    layout = options.get("memory_format") or torch.preserve_format
    like = torch.empty_like(source.host_values, dtype=dtype, device="meta", memory_format=layout)
    if device is None or device.type == "cuda":
        gpu = runtime.machine.gpu(device or source.gpu)
        return copy(DeviceTensor(runtime.machine.allocate(gpu, like), gpu), source)
    if device.type == "meta":
        return like
    host = torch.empty_like(like, device="cpu")
    host.untyped_storage().fill_(255)
    return copy(mark_pinned(host) if non_blocking else host, source, non_blocking)


def _common_gpu(op, args, kwargs):
    """A scalar may be on the CPU. So may indices, which torch then uploads and waits for."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    gpus = {x.gpu for x in tensors if isinstance(x, DeviceTensor)}
    on_host = any(x.dim() for x in tensors if not isinstance(x, DeviceTensor))
    if on_host and op.overloadpacket in _INDEXING and isinstance(args[0], DeviceTensor):
        runtime.machine.wait(args[0].gpu)
    elif on_host or len(gpus) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    return gpus.pop()


def _reads_back(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _READS_BACK.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _on_cpu(op):
    """Only CUDA has torch's int4 layout, and matmuls that give another type than their inputs'."""
    if op in int4.STAND_INS:
        return int4.STAND_INS[op]
    if op.overloadpacket not in _MATMULS or not op._overloadname.startswith("dtype"):
        return op

    def in_float32(*args, out=None, **kwargs):
        *matrices, dtype = args
        result = op.overloadpacket(*(x.float() for x in matrices), **kwargs).to(dtype)
        return result if out is None else out.copy_(result)

    return in_float32


def _with_device(op, kwargs, device):
    if any(argument.name == "device" for argument in op._schema.arguments):
        return kwargs | {"device": torch.device(device)}
    return kwargs


def _unwrap(tree):
    return tree_map_only(DeviceTensor, lambda x: x.host_values, tree)


def _bytes(x):
    return x.flatten().clone().view(torch.uint8)
