// The float ops, written with torch's ops. An exported program has no branch for a call that a kernel
// declines, such as one with NaN, so its overloads run these. Each takes the arguments of its kernel.
#pragma once

#include <tuple>

#include "ops/float_operands.h"

namespace turbo {

Tensor attention_by_torch(const Tensor& query, const Sizes& query_view, const Tensor& key,
                          const Sizes& key_view, const Tensor& value, const Sizes& value_view,
                          const MaybeTensor& mask, bool is_causal, std::optional<double> scale,
                          bool enable_gqa, int64_t repeats, const std::optional<Sizes>& shape);

Tensor eager_attention_by_torch(const Tensor& query, const Sizes& query_view, const Tensor& key,
                                const Sizes& key_view, const Tensor& value, const Sizes& value_view,
                                double scale, const MaybeTensor& bias, const MaybeTensor& second_bias,
                                const MaybeTensor& hidden, double fill, bool is_key_transposed,
                                int64_t repeats, const std::optional<Sizes>& shape);

std::tuple<Tensor, MaybeTensor> normalize_by_torch(const Tensor& x, const MaybeTensor& residual,
                                                   const Sizes& shape, const MaybeTensor& weight,
                                                   const MaybeTensor& bias, double eps, bool is_centred,
                                                   bool keeps_sum);

}  // namespace turbo
