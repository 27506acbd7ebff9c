"""Matrix products, and what is built on them."""

import torch
import torch.nn.functional as F

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from wide.registry import case


@hipsr.kernel
def matmul_kernel(a, b, c, m, n, k, b_row, b_column, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    in_group = 8 * tl.cdiv(n, N)
    first = tl.program_id(0) // in_group * 8
    height = min(tl.cdiv(m, M) - first, 8)
    i = (first + tl.program_id(0) % in_group % height) * M + tl.arange(0, M)
    j = tl.program_id(0) % in_group // height * N + tl.arange(0, N)
    depth = tl.arange(0, K)
    a += (i % m)[:, None] * k + depth[None, :]
    b += depth[:, None] * b_row + (j % n)[None, :] * b_column
    total = tl.zeros((M, N), tl.float32 if c.dtype.element_ty == tl.bfloat16 else c.dtype.element_ty)
    for done in range(0, k, K):
        left = tl.load(a, mask=depth[None, :] < k - done, other=0)
        right = tl.load(b, mask=depth[:, None] < k - done, other=0)
        if left.dtype != right.dtype:
            left, right = left.to(tl.int16), right.to(tl.int16)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        a += K
        b += K * b_row
    tl.store(c + i[:, None] * n + j[None, :], total, mask=(i < m)[:, None] & (j < n)[None, :])


def matmul(a, b, tile, dtype=None):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty(m, n, dtype=dtype or a.dtype)
    matmul_kernel[(hipsr.cdiv(m, tile[0]) * hipsr.cdiv(n, tile[1]),)](a, b, c, m, n, k, *b.stride(), *tile)
    return c


def _against_mkl(a, b, tile):
    return {"hipsr": lambda: matmul(a, b, tile), "MKL": lambda: a @ b}


@case
def matmul_32():
    return _against_mkl(torch.randn(1024, 1024), torch.randn(1024, 1024), (32, 32, 32))


@case
def linear_64():
    return _against_mkl(torch.randn(512, 1024), torch.randn(2048, 1024).T, (64, 64, 32))


@case
def matmul_f64():
    return _against_mkl(torch.randn(768, 768).double(), torch.randn(768, 768).double(), (64, 64, 32))


@case
def one_token():
    return _against_mkl(torch.randn(1, 4096), torch.randn(4096, 4096), (16, 64, 64))


@case
def one_token_linear():
    return _against_mkl(torch.randn(1, 4096), torch.randn(4096, 4096).T, (16, 64, 64))


@case(tolerance=0)
def matmul_int8():
    a, w = (torch.randint(-128, 128, (rows, 1024), dtype=torch.int8) for rows in (512, 1024))
    return {
        "hipsr": lambda: matmul(a, w.T, (128, 128, 64), torch.int32),
        "_int_mm": lambda: torch._int_mm(a, w.T),
        "MKL, as f32": lambda: (a.float() @ w.float().T).int(),
    }


@case(tolerance=0)
def matmul_uint8():
    """Unsigned activations times signed weights, as static quantisation leaves them."""
    a = torch.randint(256, (512, 1024), dtype=torch.uint8)
    w = torch.randint(-128, 128, (1024, 1024), dtype=torch.int8)
    correction = 128 * w.sum(0, dtype=torch.int32)
    return {
        "hipsr": lambda: matmul(a, w, (128, 128, 64), torch.int32),
        "_int_mm": lambda: torch._int_mm((a ^ 128).view(torch.int8), w) + correction,
        "MKL, as f32": lambda: (a.float() @ w.float()).int(),
    }


@case(tolerance=1e-2)
def linear_bf16():
    a, w = (torch.randn(rows, 1024).bfloat16() for rows in (512, 2048))
    return {
        "hipsr": lambda: matmul(a, w.T, (128, 128, 32)),
        "MKL, as f32": lambda: (a.float() @ w.float().T).bfloat16(),
        "eager": lambda: a @ w.T,
    }


@hipsr.kernel
def paged_kernel(q, keys, values, pages, out, length, heads, SHARING: tl.constexpr, D: tl.constexpr):
    """One token of each sequence. `SHARING` query heads, padded to 16 rows, read one head of the cache."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    i, d, slots = tl.arange(0, 16), tl.arange(0, D), tl.arange(0, 16)
    queries = ((sequence * heads + head) * SHARING + i[:, None]) * D + d[None, :]
    query = tl.load(q + queries, mask=i[:, None] < SHARING, other=0)
    peak, norm, total = (
        tl.full((16,), -1e30, tl.float32),
        tl.zeros((16,), tl.float32),
        tl.zeros((16, D), tl.float32),
    )
    for number in range(tl.cdiv(length, 16)):
        page, is_filled = (
            tl.load(pages + sequence * tl.cdiv(length, 16) + number),
            number * 16 + slots < length,
        )
        rows = ((page * 16 + slots) * heads + head) * D
        key = tl.load(keys + rows[None, :] + d[:, None], mask=is_filled[None, :], other=0)
        scores = tl.where(is_filled[None, :], tl.dot(query, key) * D**-0.5, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = tl.load(values + rows[:, None] + d[None, :], mask=is_filled[:, None], other=0)
        total = total * decay[:, None] + tl.dot(weights, value)
        peak, norm = higher, norm * decay + tl.sum(weights, 1)
    tl.store(out + queries, total / norm[:, None], mask=i[:, None] < SHARING)


@case
def paged_decode():
    """The peer is given the pages in order."""
    q, pages = torch.randn(8, 8, 4, 128), torch.randperm(512).int().view(8, 64)
    keys, values = torch.randn(2, 512, 16, 8, 128)
    k, v = (each[pages].flatten(1, 2).transpose(1, 2).contiguous() for each in (keys, values))

    def ours():
        out = torch.empty_like(q)
        paged_kernel[8, 8](q, keys, values, pages, out, 1024, 8, 4, 128)
        return out

    return {"hipsr": ours, "SDPA": lambda: F.scaled_dot_product_attention(q, k, v)}


@hipsr.kernel
def gemv_kernel(w, x, out, n, k, N: tl.constexpr, K: tl.constexpr):
    j, total = tl.program_id(0) * N + tl.arange(0, N), tl.zeros((N, K), tl.float32)
    for done in range(0, k, K):
        depth = done + tl.arange(0, K)
        rows = tl.load(
            w + j[:, None] * k + depth[None, :], mask=(j < n)[:, None] & (depth < k)[None, :], other=0
        )
        total += rows * tl.load(x + depth, mask=depth < k, other=0)[None, :]
    tl.store(out + j, tl.sum(total, 1), mask=j < n)


@case
def gemv_by_sums():
    w, x = torch.randn(4096, 4096), torch.randn(4096)

    def ours():
        out = torch.empty(4096)
        gemv_kernel[(256,)](w, x, out, 4096, 4096, 16, 128)
        return out

    return {"hipsr": ours, "MKL": lambda: w @ x}


@hipsr.kernel
def split_k_kernel(a, b, c, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros((M, N), tl.float32)
    for done in range(tl.program_id(2) * K, k, tl.num_programs(2) * K):
        d = done + tl.arange(0, K)
        total += tl.dot(tl.load(a + i[:, None] * k + d[None, :]), tl.load(b + d[:, None] * n + j[None, :]))
    tl.atomic_add(c + i[:, None] * n + j[None, :], total)


@case
def split_k():
    a, b = torch.randn(128, 4096), torch.randn(4096, 1024)

    def ours():
        split_k_kernel[2, 16, 4](a, b, c := torch.zeros(128, 1024), 1024, 4096, 64, 64, 32)
        return c

    return {"hipsr": ours, "MKL": lambda: a @ b}


@case
def four_tokens():
    return _against_mkl(torch.randn(4, 4096), torch.randn(4096, 4096), (16, 64, 64))
