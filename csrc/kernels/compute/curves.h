// Activations. None uses an estimating instruction, as those differ between CPUs.
//
// Each takes one vector or a Batch of them.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd/simd.h"

namespace turbo::JITQUANT_SET {

constexpr float kLog2E = 1.44269504F;

// Vectors that take each step together. The steps of one wait for each other for longer than a CPU looks
// ahead.
constexpr int kBatch = 4;

// Values that will be rounded to levels need only be coarse.
template <bool kIsCoarse>
struct Batch {
  Floats vectors[kBatch];
};

template <class Step, class... Others>
JITQUANT_INLINE Floats each(Step step, Floats first, Others... others) {
  return step(first, others...);
}

template <class Step, bool kIsCoarse, class... Others>
JITQUANT_INLINE Batch<kIsCoarse> each(Step step, Batch<kIsCoarse> first, const Others&... others) {
  JITQUANT_UNROLL for (int index = 0; index < kBatch; ++index) {
    first.vectors[index] = step(first.vectors[index], others.vectors[index]...);
  }
  return first;
}

template <class Values>
JITQUANT_INLINE Values times(const Values& first, const Values& second) {
  return each([](Floats a, Floats b) { return a * b; }, first, second);
}

template <class Values>
JITQUANT_INLINE Values scaled(const Values& values, float factor) {
  return each([=](Floats x) { return x * factor; }, values);
}

// The coefficients run from the constant term up.
template <class Values, class... Higher>
JITQUANT_INLINE Values polynomial(const Values& values, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return each([=](Floats) { return splat(constant); }, values);
  } else {
    const auto step = [=](Floats sum, Floats x) { return multiply_add(sum, x, splat(constant)); };
    return each(step, polynomial(values, higher...), values);
  }
}

// 2^x + addend. The power is right to two parts in 10^7, or if coarse to one in 10^4. It is 0 below -126.5,
// and infinite above 127.5.
template <class Values>
JITQUANT_INLINE Values power_of_two(const Values& exponents, float addend = 0) {
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the last bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Values bounded = each([](Floats x) { return clamp(x, -127, 128); }, exponents);
  const Values rounded = each([=](Floats x) { return x + kRounder; }, bounded);
  const Values fractions =
      each([=](Floats x, Floats whole) { return x - (whole - kRounder); }, bounded, rounded);
  const Values powers =
      std::is_same_v<Values, Batch<true>>
          ? polynomial(fractions, 1.F, .69328299F, .24221138F, .05500876F)
          : polynomial(fractions, 1.F, .69314698F, .24022242F, .05550734F, .00967152F, .00132647F);
  const auto join = [=](Floats power, Floats whole) {
    return multiply_add(power, Floats(Words(whole) << 23), splat(addend));
  };
  return each(join, powers, rounded);
}

// x / (1 + 2^exponent), of which most smooth activations are a form.
template <class Values>
JITQUANT_INLINE Values damped(const Values& values, const Values& exponents) {
  return each([](Floats x, Floats divisor) { return x / divisor; }, values, power_of_two(exponents, 1));
}

template <class Values>
JITQUANT_INLINE Values sigmoid(const Values& x) {
  return damped(polynomial(x, 1), scaled(x, -kLog2E));
}

template <class Values>
JITQUANT_INLINE Values hard_sigmoid(const Values& values) {
  return each([](Floats x) { return clamp(x, 0, 1); }, polynomial(values, .5F, 1.F / 6));
}

template <class Values>
JITQUANT_INLINE Values hyperbolic_tangent(const Values& values) {
  // Near zero the subtraction would cancel all but rounding errors.
  const auto choose = [](Floats x, Floats shifted) {
    return magnitude(x) < .125F ? x * polynomial(x * x, 1.F, -1.F / 3, 2.F / 15) : shifted - 1.F;
  };
  return each(choose, values, damped(polynomial(values, 2), scaled(values, -2 * kLog2E)));
}

template <class Values>
JITQUANT_INLINE Values elu(const Values& values, float alpha) {
  const auto choose = [=](Floats x, Floats power_less_one) {
    const Floats below_zero = x > -.0625F ? x * polynomial(x, 1.F, .5F, 1.F / 6, 1.F / 24) : power_less_one;
    return x > 0.F ? x : below_zero * alpha;
  };
  return each(choose, values, power_of_two(scaled(values, kLog2E), -1));
}

// Within 4e-6. The polynomial is a minimax fit to the log-odds of the normal distribution, up to 5.5.
template <class Values>
JITQUANT_INLINE Values gelu(const Values& values) {
  const Values squares = each([](Floats x) { return lesser(x * x, splat(30.25F)); }, values);
  const Values slopes =
      polynomial(squares, -2.3021143F, -.10514166F, 3.2990389e-4F, 9.2137994e-5F, -3.385568e-6F);
  return damped(values, times(values, slopes));
}

template <class Values>
JITQUANT_INLINE Values gelu_tanh(const Values& x) {
  constexpr float kSlope = -2 * kLog2E * .79788456F;
  return damped(x, times(x, polynomial(times(x, x), kSlope, kSlope * .044715F)));
}

// Calls `use(curve)` with the activation as a function of a Batch.
template <class Use>
JITQUANT_INLINE void with_curve(const Activation& activation, Use use) {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  const auto by_vector = [&](auto step) { use([=](const auto& x) { return each(step, x); }); };
  switch (activation.curve) {
    case Curve::kNone:
      return use([](const auto& x) { return x; });
    case Curve::kClamp:
      return by_vector([=](Floats x) { return clamp(x, alpha, beta); });
    case Curve::kLeakyRelu:
      return by_vector([=](Floats x) { return x > 0.F ? x : x * alpha; });
    case Curve::kElu:
      return use([=](const auto& x) { return elu(x, alpha); });
    case Curve::kSigmoid:
      return use([](const auto& x) { return sigmoid(x); });
    case Curve::kHardSigmoid:
      return use([](const auto& x) { return hard_sigmoid(x); });
    case Curve::kHardSwish:
      return use([](const auto& x) { return times(x, hard_sigmoid(x)); });
    case Curve::kSilu:
      return use([](const auto& x) { return damped(x, scaled(x, -kLog2E)); });
    case Curve::kTanh:
      return use([](const auto& x) { return hyperbolic_tangent(x); });
    case Curve::kGelu:
      return use([](const auto& x) { return gelu(x); });
    case Curve::kGeluTanh:
      return use([](const auto& x) { return gelu_tanh(x); });
  }
}

}  // namespace turbo::JITQUANT_SET
