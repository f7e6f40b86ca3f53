"""The activations, each under its public name, and their derivatives. They take f32 or f64 (ReLU integers too), and
keep NaN."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_QUICK = tl.constexpr(1.702)
_LIMIT = tl.constexpr(7.0)  # of the clamped gate's two inputs


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def relu_derivative(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, 1.0)


@triton.jit
def relu2(x: tl.tensor) -> tl.tensor:
    return relu(x) * relu(x)


@triton.jit
def relu2_derivative(x: tl.tensor) -> tl.tensor:
    return 2 * relu(x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        # gelu(x) = relu(x) - t * Q(t), with t = |x|. At 12 the tail is exactly 0, so infinities never meet it.
        t = tl.minimum(tl.abs(x), 12.0)
        return tl.fma(_normal_tail(t), t * -1.0, tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def gelu_derivative(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * 0.3989422804014327 * tl.exp2(x * x * (-0.5 * _LOG2_E))
    else:
        tail = _normal_tail(tl.minimum(tl.abs(x), 12.0))
        density = tl.exp2(tl.fma(x * x, -0.5 * _LOG2_E, -1.3257480647361592))
        return tl.fma(x, density, tl.where(x < 0, tail, 1 - tail))


@triton.jit
def _normal_tail(t: tl.tensor) -> tl.tensor:
    """`tl.erf` is three times the work, and loses the tail to cancellation. With this minimax fit of log2 Q on [0, 6],
    t * Q(t) is within 4e-8 absolute and 4e-5 relative, and falls on from there."""
    p = tl.fma(t, -1.43403912e-06, 2.30062586e-05)
    p = tl.fma(p, t, -1.11853717e-04)
    p = tl.fma(p, t, -3.04077166e-04)
    p = tl.fma(p, t, 7.26028107e-03)
    p = tl.fma(p, t, -5.26140538e-02)
    p = tl.fma(p, t, -4.59176477e-01)
    p = tl.fma(p, t, -1.15110793)
    return tl.exp2(tl.fma(p, t, -1.0))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel in the tail.
    return _divided(x, 1 + tl.exp2(_cubic(x, -2.302208198144325, -0.1029432395800235)))


@triton.jit
def gelu_tanh_derivative(x: tl.tensor) -> tl.tensor:
    x = tl.where(tl.abs(x) > 100, tl.where(x < 0, -100.0, 100.0), x)  # its cube would overflow
    s = _divided(1.0, 1 + tl.exp2(_cubic(x, -2.302208198144325, -0.1029432395800235)))
    return _product_rule(s, _cubic(x, 1.5957691216057308, 0.21406444881780072))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return _divided(x, 1 + tl.exp2(x * -_LOG2_E))


@triton.jit
def silu_derivative(x: tl.tensor) -> tl.tensor:
    return _product_rule(sigmoid(x), x)


@triton.jit
def quick_gelu(x: tl.tensor) -> tl.tensor:
    return _divided(x, 1 + tl.exp2(x * (-_QUICK * _LOG2_E)))


@triton.jit
def quick_gelu_derivative(x: tl.tensor) -> tl.tensor:
    return silu_derivative(x * _QUICK)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return _divided(1.0, 1 + tl.exp2(x * -_LOG2_E))


@triton.jit
def sigmoid_derivative(x: tl.tensor) -> tl.tensor:
    s = sigmoid(tl.abs(x) * -1.0)  # on this side it does not cancel
    return s * (1 - s)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the exponential form cancels, it is Lambert's continued fraction."""
    depth: tl.constexpr = 9 if x.dtype == tl.float64 else 4
    square = x * x
    above = square * 0 + (2 * depth + 1)
    below = (2 * depth - 1) * above + square
    for level in tl.static_range(depth - 2, -1, -1):
        below, above = tl.fma(square, above, (2 * level + 1) * below), below
    e = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    near = tl.abs(x) < 0.75
    return _divided(tl.where(near, x * above, tl.where(x < 0, e - 1, 1 - e)), tl.where(near, below, 1 + e))


@triton.jit
def tanh_derivative(x: tl.tensor) -> tl.tensor:
    return 4 * sigmoid_derivative(2 * x)


@triton.jit
def clamped_swiglu(x: tl.tensor) -> tl.tensor:
    return quick_gelu(tl.where(x > _LIMIT, _LIMIT, x))


@triton.jit
def clamped_swiglu_derivative(x: tl.tensor) -> tl.tensor:
    return tl.where(x > _LIMIT, 0, quick_gelu_derivative(x))


@triton.jit
def clamped_up(x: tl.tensor) -> tl.tensor:
    """What the clamped gate multiplies."""
    return tl.where(x > _LIMIT, _LIMIT, tl.where(x < -_LIMIT, -_LIMIT, x)) + 1


@triton.jit
def clamped_up_derivative(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) <= _LIMIT, 1.0, 0.0)


@triton.jit
def _cubic(x: tl.tensor, linear: tl.constexpr, cubic: tl.constexpr) -> tl.tensor:
    # `fma` would round the constant to f32.
    return x * (cubic * x * x + linear if x.dtype == tl.float64 else tl.fma(cubic * x, x, linear))


@triton.jit
def _product_rule(s: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """The derivative of x * s, where s is the sigmoid of u, and `slope` is x times that of u."""
    return tl.fma(s * (1 - s), slope, s)


@triton.jit
def _divided(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's f32 division takes six instructions."""
    if y.dtype == tl.float64:
        return x / y
    else:
        return x * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [y], y.dtype, True, 1)


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    """For the derivative of a gate that has no activation."""
    return x


@triton.jit
def identity_derivative(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, 1.0, x)
