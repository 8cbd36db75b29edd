"""What makes a CPU fast: the better matrix library, an allocator that keeps its pages, and bf16 only where native."""

import ctypes
import functools
import platform

import torch
from torch import Tensor

# Below this many multiplications, preparing a oneDNN primitive costs more than it gains.
_ONEDNN_FROM = 2**21
# A product up to this size stays in the cache until it is added. A larger one is made so many rows at a time.
_CACHED_ELEMENTS, _ROWS = 2**21, 512
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def prefers_onednn() -> bool:
    """torch gives fp32 products to MKL, which uses AVX-512 on Intel's processors alone. oneDNN uses it on all."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def has_native_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def is_eager_fp32(tensor: Tensor) -> bool:
    """Whether each operation on it is a pass through memory of its own, so that a derivative by hand saves time."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.compiler.is_compiling()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, on any device. It is not differentiable."""
    large = left.numel() * right.shape[1] >= _ONEDNN_FROM
    if large and left.is_cpu and left.dtype == torch.float32 and prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add to an fp32 total. `left` is the transpose of a contiguous matrix."""
    if left.dtype == total.dtype and not prefers_onednn():
        total.addmm_(left, right)
        return
    rows = len(total) if total.numel() <= _CACHED_ELEMENTS else _ROWS
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        # The product transposes `factor`, which torch does several times faster if it has no gaps.
        part.add_(matmul(factor.T.contiguous().T, right))


def tune_allocator() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault its pages in again a moment later."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
