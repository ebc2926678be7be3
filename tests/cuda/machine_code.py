"""Compiles a traced launch for a GPU that need not be there, and reads the result."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TYPES = {
    torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv", torch.int8: "i8", torch.uint8: "u8", torch.int16: "i16",
    torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip
SCALARS = {bool: "u1", int: "i32", float: "fp32"}


class Variant(NamedTuple):
    """All that Triton compiles a kernel for: types, constants, and what is aligned or is 1."""

    kernel: Any
    parameters: tuple  # a name, a type, and the constant or whether the value is aligned
    options: tuple

    @classmethod
    def of(cls, launch):
        values = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options
        found = []
        for parameter in launch.kernel.params:
            value = values.pop(parameter.name, parameter.default)
            special = type(value) is int and not parameter.do_not_specialize
            if parameter.is_constexpr or value is None or (special and value == 1):
                found.append((parameter.name, "constexpr", value))
            elif isinstance(value, torch.Tensor):
                aligned = value.storage_offset() * value.element_size() % 16 == 0
                found.append((parameter.name, f"*{TYPES[value.dtype]}", aligned))
            else:
                found.append((parameter.name, SCALARS[type(value)], special and value % 16 == 0))
        return cls(launch.kernel, tuple(found), tuple(values.items()))

    @property
    def constants(self):
        return {name: value for name, kind, value in self.parameters if kind == "constexpr"}

    @property
    def min_capability(self):
        return 89 if any(kind == "*fp8e4nv" for _, kind, _ in self.parameters) else 80

    def __str__(self):
        types = dict.fromkeys(kind[1:] for _, kind, _ in self.parameters if kind[0] == "*")
        values = self.constants | {k: v for k, v in self.options if k.startswith("num_")}
        listed = " ".join(f"{name}={value}" for name, value in values.items() if value is not None)
        return f"{self.kernel.__name__}({' '.join(types)}; {listed})"


def inspect(variant, capability, count_loop=False):
    """Compiles the variant, and gives the facts that the tests have limits for."""
    constants, options = variant.constants, dict(variant.options)
    if "PDL" in constants:  # as `launch` would decide on that card
        constants["PDL"] = options["launch_pdl"] = capability >= 90
    aligned = [kind != "constexpr" and flag for _, kind, flag in variant.parameters]
    source = ASTSource(
        variant.kernel,
        signature={name: kind for name, kind, _ in variant.parameters},
        constexprs=constants,
        attrs={(index,): [["tt.divisibility", 16]] for index, yes in enumerate(aligned) if yes},
    )
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    facts = {
        "traps": "trap;" in binary.asm["ptx"],
        "shared_bytes": binary.metadata.shared,
        # Triton's kernels keep nothing on the stack but spilled registers.
        "spilled_bytes": int(re.search(r"STACK:(\d+)", _cuobjdump(binary, "-res-usage"))[1]),
        "has_dot": "tt.dot " in binary.asm["ttir"],
        "tensor_cores": "mma." in binary.asm["ptx"] or "wgmma" in binary.asm["ptx"],
    }
    if count_loop:
        weights = constants["BLOCK_N"] * constants["BLOCK_K"] / (32 * binary.metadata.num_warps)
        length = matmul_loop_length(_cuobjdump(binary, "-sass"))
        facts["instructions_per_128_weights"] = round(128 * length / weights)
    return facts


def matmul_loop_length(sass):
    """The instructions of the shortest loop that loads, dequantizes and multiplies."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    lengths = []
    for end, text in code.items():
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            body = [code[at] for at in range(int(branch[1], 16), end + 1, 16)]
            if all(any(kind in line for line in body) for kind in ("LDG", "HFMA2", "MMA")):
                lengths.append(len(body))
    return min(lengths)


def _cuobjdump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
