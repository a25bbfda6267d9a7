"""Stands in for two of a Hopper GPU's FP8 kernels, when TEST_FP8_HARDWARE=1."""

import os

import torch


def quantize_rows(weight, _group_size):
    largest = weight.abs().amax(-1, keepdim=True).float().clamp(1e-10)  # SGLang pads with zeros
    scales = largest / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scales).to(torch.float8_e4m3fn), scales


def multiply(input, weight, weight_scale, bias, **_):
    assert weight.dtype == torch.float8_e4m3fn
    product = input @ weight.to(input.dtype) * weight_scale.to(input.dtype)
    return product if bias is None else product + bias


def install():
    if os.environ.get("TEST_FP8_HARDWARE"):
        from sglang.srt.layers.quantization import fp8

        fp8.cutlass_fp8_supported = lambda: True
        fp8.per_token_group_quant_fp8, fp8.apply_fp8_linear = quantize_rows, multiply
