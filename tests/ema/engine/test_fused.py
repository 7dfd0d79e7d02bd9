"""The Triton kernel: its results, the code that it compiles to, and what it asks of a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

import ema
from benchmarks import counts
from ema.engine import fused
from tests.cli import ROOT

F32, BF16 = torch.float32, torch.bfloat16
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")


@pytest.mark.parametrize(
    "interpreted", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=NO_GPU)]
)
def test_its_results(interpreted):
    """In a process of its own, because the interpreter replaces Triton's functions."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "tests/ema/engine/kernel_cases.py"]
    settings = os.environ | ({"TRITON_INTERPRET": "1"} if interpreted else {})
    done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def ptx(weights, averages, capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from ema.engine import triton_kernel

    types = {"WEIGHT": triton.language.dtype(weights), "AVERAGE": triton.language.dtype(averages)}
    constants = types | {"BLOCK": fused.BLOCK}
    signature = {"table": "*i64", "rows": "*i32", "rates": ("fp32",) * 4, "draw": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(triton_kernel.update, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, {"num_warps": fused.WARPS}).asm["ptx"]


def type_pairs():
    usual = [("bf16", "bf16")]
    pairs = [(w, a) for w in ("fp64", "fp32", "fp16", "bf16") for a in ("fp64", "fp32", "bf16")]
    return [pytest.param(*p, marks=[] if p in usual else pytest.mark.slow) for p in pairs]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("weights", "averages"), type_pairs())
def test_it_moves_16_bytes_at_once_at_64_bit_offsets(
    monkeypatch, tmp_path, weights, averages, capability
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = ptx(weights, averages, capability)
    assert f".target sm_{capability}" in code
    # A thread's elements of the weights, and of each of two averages, in pieces of 16 bytes.
    elements = fused.BLOCK // (32 * fused.WARPS)
    weight, average = (elements * int(name[-2:]) // 128 for name in (weights, averages))
    assert len(re.findall(r"ld\.global\.(v4\.b32|v2\.b64)", code)) == weight + 2 * average
    assert len(re.findall(r"st\.global\.(v4\.b32|v2\.b64)", code)) == 2 * average
    # The block's number in its tensor becomes an offset in bytes, and is added, all in 64 bits.
    block = re.findall(r"sub\.s64\s+(%rd\d+), %rd\d+, %rd\d+;", code)[0]
    for name in (weights, averages):
        shift = (fused.BLOCK * int(name[-2:]) // 8).bit_length() - 1
        (offset,) = re.findall(rf"shl\.b64\s+(%rd\d+), {block}, {shift};", code)
        assert re.search(rf"add\.s64\s+%rd\d+, {offset}, %rd\d+;", code)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(("weights", "averages"), [(F32, F32), (BF16, F32), (BF16, BF16)])
def test_seven_billion_parameters_take_one_launch_and_the_least_bytes(weights, averages, count):
    found, least, kept = counts.update(weights, averages, count, kernel=True)
    assert (found.calls, found.waits, found.allocated) == (1, 0, 0)
    assert least <= found.bytes < 1.01 * least
    assert kept < 20e6


def test_without_triton_the_plain_path_serves_with_one_warning(monkeypatch):
    monkeypatch.setattr(fused, "has_kernel", lambda _: True)
    monkeypatch.setattr(fused, "_failures", {})
    monkeypatch.setitem(sys.modules, "triton.language", None)
    fused.obstacle.cache_clear()
    weights = [torch.zeros(3), torch.zeros(3, dtype=BF16)]
    with pytest.warns(UserWarning, match="cannot run on cpu .*triton.*foreach") as warned:
        averages = [ema.StateDictEMA(weights, decay) for decay in (0.5, [0.5, 0.9])]
    fused.obstacle.cache_clear()
    for weight in weights:
        weight.fill_(2)
    for average in averages:
        average.update()
        assert torch.cat(average.weights()).tolist() == [1] * 6
    assert len(warned) == 1
