"""The activations, each under its public name. They take f32 or f64 (ReLU integers too), and keep NaN and +inf."""

import triton
import triton.language as tl


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        # gelu(x) = relu(x) - t * Q(t), with t = |x| and Q the normal tail. `tl.erf` is three times the work, and loses
        # the tail to cancellation. This minimax fit of log2 Q on [0, 6] is within 4e-8 absolute and 4e-5 relative,
        # and falls on from there: at 12 the tail is exactly 0, so infinities never meet it.
        t = tl.minimum(tl.abs(x), 12.0)
        p = tl.fma(t, -1.43403912e-06, 2.30062586e-05)
        p = tl.fma(p, t, -1.11853717e-04)
        p = tl.fma(p, t, -3.04077166e-04)
        p = tl.fma(p, t, 7.26028107e-03)
        p = tl.fma(p, t, -5.26140538e-02)
        p = tl.fma(p, t, -4.59176477e-01)
        p = tl.fma(p, t, -1.15110793)
        return tl.fma(tl.exp2(tl.fma(p, t, -1.0)), t * -1.0, tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel in the tail.
    linear: tl.constexpr = -2.302208198144325
    cubic = -0.1029432395800235 * x
    # `fma` would round the constant to f32.
    return _times_sigmoid(x, x * (cubic * x + linear if x.dtype == tl.float64 else tl.fma(cubic, x, linear)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return _times_sigmoid(x, x * -1.4426950408889634)


@triton.jit
def _times_sigmoid(x: tl.tensor, power: tl.tensor) -> tl.tensor:
    """x / (1 + 2^power). Triton's f32 division takes six instructions."""
    if x.dtype == tl.float64:
        return x / (1 + tl.exp2(power))
    else:
        return x * tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [1 + tl.exp2(power)], x.dtype, True, 1
        )
