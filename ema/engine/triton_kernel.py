"""The update as one Triton kernel. Importing this needs Triton; `fused` launches it.

Each program takes one block of one tensor. It reads the weights once, and blends every average.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["draw"])
def update(
    table,
    rows,
    rates,
    draw,
    WEIGHT: tl.constexpr,
    AVERAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`rows` has each block's row of `table`. `draw` is 31 random bits for this update."""
    block = tl.program_id(0)
    row = table + tl.load(rows + block) * 5
    weights, averages = tl.load(row), tl.load(row + 1)  # addresses
    stride, size, first_block = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    start = (block - first_block) * BLOCK
    weights += start * (WEIGHT.primitive_bitwidth // 8)
    averages += start * (AVERAGE.primitive_bitwidth // 8)
    noise = _noise(block.to(tl.uint32) * BLOCK + tl.arange(0, BLOCK).to(tl.uint32), draw)
    # Triton loads 16 bytes at a time only from aligned addresses, and without a ragged mask.
    if (start + BLOCK <= size) & ((weights | averages | stride) % 16 == 0):
        _blend(weights, averages, stride, None, rates, noise, WEIGHT, AVERAGE, BLOCK)
    else:
        mask = tl.arange(0, BLOCK) < size - start
        _blend(weights, averages, stride, mask, rates, noise, WEIGHT, AVERAGE, BLOCK)


@triton.jit
def _blend(
    weights,
    averages,
    stride,
    mask,
    rates,
    noise,
    WEIGHT: tl.constexpr,
    AVERAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    WORK: tl.constexpr = tl.float64 if AVERAGE.is_fp64() else tl.float32
    weight = tl.load(_pointers(weights, mask, WEIGHT, BLOCK), mask).to(WORK)
    for index in tl.static_range(len(rates) // 2):
        # Triton passes floats as float32, so a rate comes as the sum of two.
        rate = tl.full((), rates[2 * index], WORK) + tl.full((), rates[2 * index + 1], WORK)
        if rate != 0:
            pointers = _pointers(averages + index * stride, mask, AVERAGE, BLOCK)
            average = tl.load(pointers, mask).to(WORK)
            near = rate < 0.5  # as in torch's lerp, step from the nearer end
            step, origin = tl.where(near, rate, rate - 1), tl.where(near, average, weight)
            average = tl.fma(tl.broadcast_to(step, (BLOCK,)), weight - average, origin)
            average = tl.where(rate == 1, weight, average)  # unlike lerp, this clears a NaN
            if AVERAGE.is_bf16():
                average = _to_bfloat16(average, noise, rate == 1)
            tl.store(pointers, average, mask)


@triton.jit
def _pointers(address, mask, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    first = address.to(tl.pointer_type(TYPE))
    if mask is None:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def _noise(position, draw):
    """16 random bits, from MurmurHash3's finalizer. Philox would outweigh the memory traffic."""
    bits = position + draw.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits >> 16


@triton.jit
def _to_bfloat16(value, noise, nearest):
    """Rounds without bias, so that steps below bfloat16's resolution still add up."""
    bits = value.to(tl.uint32, bitcast=True)
    bits += tl.where(nearest, 0x7FFF + ((bits >> 16) & 1), noise)
    high = tl.where(value != value, 0x7FC0, bits >> 16)  # the carry could turn a NaN into zero
    return high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
