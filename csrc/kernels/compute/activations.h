// Activation functions. None uses an approximate instruction such as `rcpps`, because those differ between
// CPUs.
//
// Each function takes either one vector or a VectorBatch.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_ISA {

constexpr float kLog2E = 1.44269504F;

// An activation function works on this many vectors in lockstep. One vector's chain of dependent instructions
// is longer than the CPU's out-of-order window, so interleaving several hides the latency.
constexpr int kBatchVectors = 4;

// Low precision is enough for values that will be quantized.
template <bool kLowPrecision>
struct VectorBatch {
  Floats vectors[kBatchVectors];
};

template <class Function, class... Others>
JITQUANT_INLINE Floats map_vectors(Function function, Floats first, Others... others) {
  return function(first, others...);
}

template <class Function, bool kLowPrecision, class... Others>
JITQUANT_INLINE VectorBatch<kLowPrecision> map_vectors(Function function, VectorBatch<kLowPrecision> first,
                                                       const Others&... others) {
  JITQUANT_UNROLL for (int index = 0; index < kBatchVectors; ++index) {
    first.vectors[index] = function(first.vectors[index], others.vectors[index]...);
  }
  return first;
}

template <class Vectors>
JITQUANT_INLINE Vectors multiplied(const Vectors& first, const Vectors& second) {
  return map_vectors([](Floats a, Floats b) { return a * b; }, first, second);
}

template <class Vectors>
JITQUANT_INLINE Vectors scaled(const Vectors& values, float factor) {
  return map_vectors([=](Floats x) { return x * factor; }, values);
}

// Evaluates a polynomial by Horner's rule. The coefficients are listed from the constant term up.
template <class Vectors, class... Higher>
JITQUANT_INLINE Vectors polynomial(const Vectors& values, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return map_vectors([=](Floats) { return splat(constant); }, values);
  } else {
    const auto function = [=](Floats sum, Floats x) { return fmadd(sum, x, splat(constant)); };
    return map_vectors(function, polynomial(values, higher...), values);
  }
}

// Returns 2^x + addend, for x from -127 to 128. The power's relative error is at most 2e-7, or 1e-4 in low
// precision. The power is 0 for x below -126.5, and infinite for x above 127.5.
template <class Vectors>
JITQUANT_INLINE Vectors exp2_in_range(const Vectors& bounded, float addend = 0) {
  // Adding this constant rounds to an integer, and leaves that integer's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Vectors rounded = map_vectors([=](Floats x) { return x + kRounder; }, bounded);
  const Vectors fractions =
      map_vectors([=](Floats x, Floats integer) { return x - (integer - kRounder); }, bounded, rounded);
  const Vectors powers =
      std::is_same_v<Vectors, VectorBatch<true>>
          ? polynomial(fractions, 1.F, .69328299F, .24221138F, .05500876F)
          : polynomial(fractions, 1.F, .69314698F, .24022242F, .05550734F, .00967152F, .00132647F);
  const auto scale_by_exponent = [=](Floats power, Floats integer) {
    return fmadd(power, Floats(Words(integer) << 23), splat(addend));
  };
  return map_vectors(scale_by_exponent, powers, rounded);
}

// The same for any x.
template <class Vectors>
JITQUANT_INLINE Vectors exp2_plus(const Vectors& exponents, float addend = 0) {
  return exp2_in_range(map_vectors([](Floats x) { return clamp(x, -127, 128); }, exponents), addend);
}

// Returns x / (1 + 2^exponent). Most smooth activation functions have this form.
template <class Vectors>
JITQUANT_INLINE Vectors divide_by_one_plus_exp2(const Vectors& values, const Vectors& exponents) {
  return map_vectors([](Floats x, Floats divisor) { return x / divisor; }, values, exp2_plus(exponents, 1));
}

template <class Vectors>
JITQUANT_INLINE Vectors sigmoid(const Vectors& x) {
  return divide_by_one_plus_exp2(polynomial(x, 1), scaled(x, -kLog2E));
}

template <class Vectors>
JITQUANT_INLINE Vectors hard_sigmoid(const Vectors& values) {
  return map_vectors([](Floats x) { return clamp(x, 0, 1); }, polynomial(values, .5F, 1.F / 6));
}

template <class Vectors>
JITQUANT_INLINE Vectors hyperbolic_tangent(const Vectors& values) {
  // Near zero the subtraction would lose all precision, so a Taylor series is used there.
  const auto select = [](Floats x, Floats shifted) {
    return absolute(x) < .125F ? x * polynomial(x * x, 1.F, -1.F / 3, 2.F / 15) : shifted - 1.F;
  };
  return map_vectors(select, values,
                     divide_by_one_plus_exp2(polynomial(values, 2), scaled(values, -2 * kLog2E)));
}

template <class Vectors>
JITQUANT_INLINE Vectors elu(const Vectors& values, float alpha) {
  const auto select = [=](Floats x, Floats expm1) {
    const Floats below_zero = x > -.0625F ? x * polynomial(x, 1.F, .5F, 1.F / 6, 1.F / 24) : expm1;
    return x > 0.F ? x : below_zero * alpha;
  };
  return map_vectors(select, values, exp2_plus(scaled(values, kLog2E), -1));
}

// The error is within 4e-6. The polynomial is a minimax fit to the log-odds of the normal CDF, for inputs up
// to 5.5.
template <class Vectors>
JITQUANT_INLINE Vectors gelu(const Vectors& values) {
  const Vectors squares = map_vectors([](Floats x) { return minimum(x * x, splat(30.25F)); }, values);
  const Vectors slopes =
      polynomial(squares, -2.3021143F, -.10514166F, 3.2990389e-4F, 9.2137994e-5F, -3.385568e-6F);
  return divide_by_one_plus_exp2(values, multiplied(values, slopes));
}

// The error is within 1e-4, and in the negative tail within 3% of the value. GELU is `max(x, 0) - |x| * p`,
// where p is the normal CDF at -|x|. The polynomial is a weighted minimax fit to log2(p), for |x| up to 6.
template <bool kLowPrecision>
JITQUANT_INLINE VectorBatch<kLowPrecision> low_precision_gelu(const VectorBatch<kLowPrecision>& values) {
  VectorBatch<true> bounded;
  JITQUANT_UNROLL for (int index = 0; index < kBatchVectors; ++index) {
    bounded.vectors[index] = maximum(splat(-6), Floats(Ints(values.vectors[index]) | INT32_MIN));
  }
  const VectorBatch<true> tails =
      exp2_in_range(polynomial(bounded, -1.F, 1.1448724F, -.47710871F, .037261065F, .0024741763F));
  const auto combine = [](Floats x, Floats negated, Floats tail) {
    return fmadd(negated, tail, maximum(Floats{}, x));
  };
  return map_vectors(combine, values, bounded, tails);
}

template <class Vectors>
JITQUANT_INLINE Vectors gelu_tanh(const Vectors& x) {
  constexpr float kSlope = -2 * kLog2E * .79788456F;
  return divide_by_one_plus_exp2(x, multiplied(x, polynomial(multiplied(x, x), kSlope, kSlope * .044715F)));
}

// Calls `callback(function)`, where `function` applies the activation to a VectorBatch.
template <class Callback>
JITQUANT_INLINE void dispatch_activation(const Activation& activation, Callback callback) {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  const auto per_vector = [&](auto function) {
    callback([=](const auto& x) { return map_vectors(function, x); });
  };
  switch (activation.kind) {
    case ActivationKind::kNone:
      return callback([](const auto& x) { return x; });
    case ActivationKind::kClamp:
      return per_vector([=](Floats x) { return clamp(x, alpha, beta); });
    case ActivationKind::kLeakyRelu:
      return per_vector([=](Floats x) { return x > 0.F ? x : x * alpha; });
    case ActivationKind::kElu:
      return callback([=](const auto& x) { return elu(x, alpha); });
    case ActivationKind::kSigmoid:
      return callback([](const auto& x) { return sigmoid(x); });
    case ActivationKind::kHardSigmoid:
      return callback([](const auto& x) { return hard_sigmoid(x); });
    case ActivationKind::kHardSwish:
      return callback([](const auto& x) { return multiplied(x, hard_sigmoid(x)); });
    case ActivationKind::kSilu:
      return callback([](const auto& x) { return divide_by_one_plus_exp2(x, scaled(x, -kLog2E)); });
    case ActivationKind::kTanh:
      return callback([](const auto& x) { return hyperbolic_tangent(x); });
    case ActivationKind::kGelu:
      return callback([](const auto& x) { return gelu(x); });
    case ActivationKind::kGeluTanh:
      return callback([](const auto& x) { return gelu_tanh(x); });
    case ActivationKind::kLowPrecisionGelu:
      return callback([](const auto& x) { return low_precision_gelu(x); });
  }
}

}  // namespace turbo::JITQUANT_ISA
