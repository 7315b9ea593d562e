// Activations on vectors. None uses an estimating instruction, as those differ between CPUs.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_SET {

constexpr float kLog2E = 1.44269504F;

// The coefficients run from the constant term up.
template <class... Higher>
JITQUANT_INLINE Floats polynomial(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// 2^x within two parts in 10^7. It is 0 below -126.5, and infinite above 127.5.
JITQUANT_INLINE Floats power_of_two(Floats x) {
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the last bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats bounded = clamp(x, -127, 128);
  const Floats rounded = bounded + kRounder;
  const Floats fraction = bounded - (rounded - kRounder);
  const Floats power = polynomial(fraction, 1.F, .69314698F, .24022242F, .05550734F, .00967152F, .00132647F);
  return power * Floats(Words(rounded) << 23);
}

// x / (1 + 2^exponent), of which most smooth activations are a form.
JITQUANT_INLINE Floats damped(Floats x, Floats exponent) { return x / (1.F + power_of_two(exponent)); }

JITQUANT_INLINE Floats sigmoid(Floats x) { return damped(splat(1), x * -kLog2E); }
JITQUANT_INLINE Floats silu(Floats x) { return damped(x, x * -kLog2E); }
JITQUANT_INLINE Floats hard_sigmoid(Floats x) { return clamp(polynomial(x, .5F, 1.F / 6), 0, 1); }

JITQUANT_INLINE Floats hyperbolic_tangent(Floats x) {
  // Near zero the subtraction would cancel all but rounding errors.
  const Floats series = x * polynomial(x * x, 1.F, -1.F / 3, 2.F / 15);
  return magnitude(x) < .125F ? series : damped(splat(2), x * (-2 * kLog2E)) - 1.F;
}

JITQUANT_INLINE Floats elu(Floats x, float alpha) {
  const Floats series = x * polynomial(x, 1.F, .5F, 1.F / 6, 1.F / 24);
  const Floats below_zero = x > -.0625F ? series : power_of_two(x * kLog2E) - 1.F;
  return x > 0.F ? x : below_zero * alpha;
}

// Within 4e-6. The polynomial is a minimax fit to the log-odds of the normal distribution, up to 5.5.
JITQUANT_INLINE Floats gelu(Floats x) {
  const Floats square = lesser(x * x, splat(30.25F));
  return damped(
      x, x * polynomial(square, -2.3021143F, -.10514166F, 3.2990389e-4F, 9.2137994e-5F, -3.385568e-6F));
}

JITQUANT_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kSlope = -2 * kLog2E * .79788456F;
  return damped(x, x * polynomial(x * x, kSlope, kSlope * .044715F));
}

inline void activate(Floats* values, int64_t count, const Activation& activation) {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  const auto apply = [=](auto curve) {
    for (int64_t index = 0; index < count; ++index) {
      values[index] = curve(values[index]);
    }
  };
  switch (activation.curve) {
    case Curve::kNone:
      return;
    case Curve::kClamp:
      return apply([=](Floats x) { return clamp(x, alpha, beta); });
    case Curve::kLeakyRelu:
      return apply([=](Floats x) { return x > 0.F ? x : x * alpha; });
    case Curve::kElu:
      return apply([=](Floats x) { return elu(x, alpha); });
    case Curve::kSigmoid:
      return apply([](Floats x) { return sigmoid(x); });
    case Curve::kHardSigmoid:
      return apply([](Floats x) { return hard_sigmoid(x); });
    case Curve::kHardSwish:
      return apply([](Floats x) { return x * hard_sigmoid(x); });
    case Curve::kSilu:
      return apply([](Floats x) { return silu(x); });
    case Curve::kTanh:
      return apply([](Floats x) { return hyperbolic_tangent(x); });
    case Curve::kGelu:
      return apply([](Floats x) { return gelu(x); });
    case Curve::kGeluTanh:
      return apply([](Floats x) { return gelu_tanh(x); });
  }
}

}  // namespace turbo::JITQUANT_SET
