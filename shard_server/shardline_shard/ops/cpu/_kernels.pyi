"""The extension built from csrc/bindings.cpp. csrc/kernels.h documents the arguments."""

import enum
from typing import Any, TypeAlias

from numpy.typing import NDArray
from torch import Tensor

_Array: TypeAlias = Tensor | NDArray[Any]

BLOCK_SIZE: int
SAMPLING_BYTES: int
PROBE_SIZE: int
ADAPTER_LIMITS: tuple[int, int, int, int]
SCAN_STRIP: int
DENSE_BLOCK: int

def instruction_sets() -> list[str]: ...

class Storage(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    bf16_blocks = 3
    u4 = 4
    u8 = 5
    mxfp4 = 6
    e4m3 = 7
    rotated = 8
    u5 = 9
    nvfp4 = 10
    iq4 = 11
    dense_i16 = 12
    dense_i8 = 13
    q2_k = 14
    q3_k = 15
    q4_k = 16
    q5_k = 17
    q6_k = 18

class KvType(enum.Enum):
    float32 = 0
    float16 = 1
    fp8_e4m3fn = 2
    fp8_e5m2 = 3
    int16 = 4
    int8 = 5
    int4 = 6

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    clamped_silu = 4
    relu2 = 5
    sigmoid = 6

class Probe(enum.Enum):
    read = 0
    integers = 1
    shorts = 2
    floats = 3
    tiles = 4

class Matrix:
    def __init__(
        self,
        data: _Array,
        storage: Storage,
        outputs: int,
        inputs: int,
        depth: int,
        group_size: int,
        activation_block: int,
        zero_step: float,
        global_scale: float,
        gather: _Array | None,
        bias: _Array | None,
        scales: _Array | None,
        first_group_size: int,
        small_starts: _Array | None,
        small_weights: _Array | None,
        gain: _Array | None,
        /,
    ) -> None: ...

class Device:
    panel_width: int
    has_int16_dot: bool
    has_amx: bool
    sums_per_lane: int
    threads: int
    progress: int
    def __init__(self, isa: str, threads: int, nodes: list[list[int]], /) -> None: ...
    def start_profile(self) -> None: ...
    def end_profile(self) -> dict[str, tuple[float, ...]]: ...
    def probe(self, kind: Probe, memory: _Array, streams: int, tasks: int, /) -> None: ...
    def pack_int16(self, weights: _Array, panels: _Array, /) -> None: ...
    def quantize(
        self,
        weights: _Array,
        smoothing: _Array,
        codes: _Array,
        sub_scales: _Array,
        scales: _Array,
        /,
    ) -> None: ...
    def sample(self, logits: _Array, vocab: int, /, *arrays: _Array) -> None: ...

class GroupAborted(Exception): ...

class SharedGroup:
    @staticmethod
    def bytes_for(size: int, /) -> int: ...
    def __init__(
        self, memory: _Array, rank: int, size: int, partial_storage: Storage, /
    ) -> None: ...
    def all_reduce(self, x: _Array, exact: bool, /) -> None: ...
    def gather(self, x: _Array, widths: list[int], out: _Array, /) -> None: ...
    def broadcast(self, x: _Array, /) -> None: ...
    def abort(self) -> None: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def run(self, rows: int, /) -> None: ...
    def all_reduce(self, group: SharedGroup, x: _Array, exact: bool, /) -> None: ...
    def moe(
        self,
        up: list[list[Matrix]],
        down: list[list[Matrix]],
        x: _Array,
        logits: _Array,
        out: _Array,
        activation: Activation,
        sigmoid: bool,
        renormalize: bool,
        score_correction_bias: _Array | None,
        scales: _Array | None,
        groups: int,
        top_groups: int,
        gated: bool,
        /,
        *workspace: _Array,
    ) -> None: ...
    def lora(
        self,
        y: _Array,
        x: _Array | None,
        ids: _Array | None,
        inputs: int,
        first_id: int,
        layer: int,
        first_module: int,
        edges: list[int],
        /,
        *arrays: _Array,
    ) -> None: ...
    def add(self, x: _Array, y: _Array, /) -> None: ...
    def put_rows(self, x: _Array, source: _Array, index: _Array, add: bool, /) -> None: ...
    def clamp(self, x: _Array, low: _Array, high: _Array, /) -> None: ...
    def scale(self, x: _Array, factor: float, /) -> None: ...
    def head_linear(
        self,
        weights: list[list[Matrix]],
        x: _Array,
        appended: _Array | None,
        out: _Array,
        by_head: _Array,
        kept: int,
        /,
    ) -> None: ...
    def soft_cap(self, x: _Array, cap: float, /) -> None: ...
    def mean_squares(
        self,
        qkv: _Array,
        out: _Array,
        query_width: int,
        key_start: int,
        key_width: int,
        query_scale: float,
        key_scale: float,
        /,
    ) -> None: ...
    def qk_norm(
        self,
        qkv: _Array,
        weight: _Array,
        means: _Array | None,
        query_heads: int,
        head_size: int,
        eps: float,
        /,
    ) -> None: ...
    def hadamard(self, x: _Array, size: int, /) -> None: ...
    def linear(self, weight: list[Matrix], x: _Array, out: _Array, /) -> None: ...
    def embed(
        self, table: Matrix, ids: _Array, first_id: int, scale: float, out: _Array, /
    ) -> None: ...
    def add_norm(
        self,
        residual: _Array,
        delta: _Array | None,
        weight: _Array,
        bias: _Array | None,
        out: _Array,
        eps: float,
        layer_norm: bool,
        /,
    ) -> None: ...
    def activate(
        self, x: _Array, up: _Array | None, out: _Array, kind: Activation, gain: _Array | None, /
    ) -> None: ...
    def rope(
        self, x: _Array, heads: int, head_size: int, positions: _Array, table: _Array, /
    ) -> None: ...
    def short_conv(
        self,
        x: _Array,
        out: _Array,
        weight: _Array,
        bias: _Array | None,
        states: _Array,
        state_in: _Array,
        state_out: _Array,
        gated: bool,
        /,
    ) -> None: ...
    def scan(
        self,
        qkv: _Array,
        gates: _Array,
        out: _Array,
        states: _Array,
        state_in: _Array,
        state_out: _Array,
        key_heads: int,
        key_size: int,
        value_size: int,
        decay_rates: _Array,
        step_bias: _Array,
        skip: _Array | None,
        min_step: float,
        max_step: float,
        /,
    ) -> None: ...
    def full_attention(
        self,
        qkv: _Array,
        out: _Array,
        segments: _Array,
        heads: int,
        kv_heads: int,
        head_size: int,
        queries_per_kv: int,
        skipped: int,
        scale: float,
        bias: _Array | None,
        exact: bool,
        /,
    ) -> None: ...
    def attention(
        self,
        qkv: _Array,
        out: _Array,
        kv_cache: _Array,
        kv_type: KvType,
        positions: _Array,
        slots: _Array,
        block_tables: _Array,
        heads: int,
        kv_heads: int,
        head_size: int,
        queries_per_kv: int,
        skipped: int,
        scale: float,
        cap: float,
        window: int,
        sinks: _Array | None,
        slopes: _Array | None,
        kv_scales: _Array | None,
        latent: int,
        stores: bool,
        boost: float,
        boost_period: int,
        last_keys: _Array,
        /,
    ) -> None: ...
