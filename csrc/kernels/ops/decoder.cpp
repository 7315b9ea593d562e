// The ops that run large parts of a decoder in one call. For one token, calling each part takes longer than
// its arithmetic. Both give the bits of the ops that they stand for. No exported program holds them.
#include <cstring>
#include <numeric>

#include "layers/dynamic_linear.h"
#include "ops/arguments.h"
#include "ops/attention_operands.h"
#include "ops/fallbacks.h"
#include "ops/kv_cache.h"

namespace turbo {

namespace {

// Prepares attention for new tokens: it rotates their queries and keys, and appends their keys and values.
class NewTokens {
 public:
  HeadTensor<const float> queries;
  HeadTensor<const float> keys;
  HeadTensor<const float> values;

  bool rotate(Tensor& cos, Tensor& sin, int64_t axis, std::optional<int64_t> half) {
    const auto of_queries = Rope::of(queries, cos, sin, axis, half);
    const auto of_keys = Rope::of(keys, cos, sin, axis, half);
    if (!of_queries || !of_keys) {
      return false;
    }
    rotated_.emplace(queries.elements() + keys.elements());
    queries = of_queries->write(rotated_->data());
    keys = of_keys->write(rotated_->data() + queries.elements());
    return true;
  }

  // Replaces each cache by the longer one, and gives the layer its operands.
  bool append(Tensor& key_cache, Tensor& value_cache, AttentionLayer& layer) const {
    const auto grow = [&](Tensor& cache, const HeadTensor<const float>& x, CacheTensor& operand) {
      const MaybeTensor longer = appended_in_place(cache, x, layer.allows_int16);
      return longer && read(operand, cache = *longer, {});
    };
    layer.queries = queries;
    return grow(key_cache, keys, layer.keys) && grow(value_cache, values, layer.values);
  }

 private:
  std::optional<Scratch<float>> rotated_;
};

// Runs `rotary` on the query and the key if it has `cos` and `sin`, then `append_in_place`, and then
// `attention`. It returns that result and the two longer caches. With `is_quantized_next`, the caches may
// narrow and attention may use 16 bits.
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> cached_attention(
    Tensor query, const Sizes& query_view, Tensor key, const Sizes& key_view, Tensor value,
    const Sizes& value_view, Tensor key_cache, Tensor value_cache, const MaybeTensor& mask,
    std::optional<double> scale, bool enable_gqa, int64_t repeats, std::optional<Sizes> shape,
    bool is_quantized_next, MaybeTensor cos, MaybeTensor sin, int64_t axis, std::optional<int64_t> half) {
  NewTokens tokens;
  AttentionLayer layer;
  layer.allows_int16 = is_quantized_next;
  if (!read(tokens.queries, query, query_view) || !read(tokens.keys, key, key_view) ||
      !read(tokens.values, value, value_view) || cos.has_value() != sin.has_value() ||
      (cos && !tokens.rotate(*cos, *sin, axis, half)) || !tokens.append(key_cache, value_cache, layer) ||
      !read_settings(layer, mask, false, scale, enable_gqa, repeats)) {
    return {};
  }
  MaybeTensor y = run_attention(layer, layer.queries.has_heads_inside(), shape);
  return {std::move(y), std::move(key_cache), std::move(value_cache)};
}

// The self-attention of each of `decoder_layers`.
struct SelfAttention {
  int64_t batch;
  int64_t positions;
  int64_t head_dim;
  MaybeTensor mask;
  std::optional<double> scale;
  MaybeTensor cos;
  MaybeTensor sin;

  // A row of `projected` has `columns` values: queries as wide as a row of `y`, then keys, and then values.
  void run(const float* projected, int64_t columns, Tensor& key_cache, Tensor& value_cache, const Array& y) {
    const auto heads = [&](int64_t start, int64_t width) {
      const auto layout =
          heads_of_columns(batch * positions, columns, start, width, {batch, positions, -1, head_dim});
      require(layout.has_value(), "a projection does not divide into heads of ", head_dim, " features.");
      return HeadTensor<const float>{*layout, projected + start};
    };
    const int64_t width = y.sizes().back();
    const int64_t key_width = (columns - width) / 2;
    require(width + 2 * key_width == columns, "a projection has as many keys as values.");
    NewTokens tokens;
    tokens.queries = heads(0, width);
    tokens.keys = heads(width, key_width);
    tokens.values = heads(width + key_width, key_width);
    require(!cos || (sin && tokens.rotate(*cos, *sin, -1, std::nullopt)),
            "cos and sin do not fit the heads.");
    AttentionLayer layer;
    layer.allows_int16 = true;
    require(tokens.append(key_cache, value_cache, layer), "a cache does not fit the new keys and values.");
    require(read_settings(layer, mask, false, scale, true, 1) && layer.broadcast_operands(),
            "the mask or the heads of the cache do not fit the queries.");
    if (!layer.run({dense_layout(4, layer.queries.sizes, true), y.data<float>()})) {
      run_by_torch(layer.queries, key_cache, value_cache, y);
    }
  }

  // The kernels decline NaN and infinity.
  void run_by_torch(const HeadTensor<const float>& queries, const Tensor& keys, const Tensor& values,
                    const Array& y) const {
    using torch::stable::to;
    const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
    const Tensor query = torch::stable::from_blob(const_cast<float*>(queries.data), queries.sizes,
                                                  queries.strides, cpu, kFloat32);
    const Array result = Array(attention_by_torch(query, {}, to(keys, kFloat32), {}, to(values, kFloat32), {},
                                                  mask, false, scale, true, 1, y.sizes()))
                             .contiguous();
    std::memcpy(y.data(), result.data(), y.count() * sizeof(float));
  }
};

// The linear layers of a decoder layer, in the order in which they run.
enum Part : uint8_t { kProjection, kOutput, kHidden, kLast, kParts };
// In the list of `decoder_layers`, each layer has a pack for each part, and then these two caches.
constexpr int64_t kKeys = kParts;
constexpr int64_t kValues = kParts + 1;
constexpr int64_t kTensorsPerLayer = kParts + 2;

// The checked weights of all layers.
class DecoderWeights {
 public:
  DecoderWeights(const std::vector<Tensor>& tensors, const Tensor& factors, const Tensor& norm_weights,
                 const MaybeTensor& norm_biases, int64_t features, bool is_gated) {
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (index % kTensorsPerLayer < kParts) {
        packs_.emplace_back(tensors[index]);
      }
    }
    const int64_t hidden = shape(kLast).inputs;
    const int64_t inputs[] = {features, shape(kOutput).inputs, features, hidden};
    const int64_t outputs[] = {shape(kProjection).outputs, features, is_gated ? 2 * hidden : hidden,
                               features};
    for (size_t index = 0; index < packs_.size(); ++index) {
      const WeightShape& own = packs_[index].weights.shape();
      require(own.window_axes == 0 && own.inputs == inputs[index % kParts] &&
                  own.outputs == outputs[index % kParts],
              "the weights of the decoder layers do not fit x or each other.");
    }
    require(!is_gated || DynamicLinearLayer::can_fuse_gate(shape(kHidden)),
            "a gated hidden layer needs a multiple of ", 2 * kNR, " outputs.");
    std::partial_sum(inputs, inputs + kParts, starts_ + 1);
    const auto stacked = [](const Tensor& tensor, const Sizes& sizes, const char* name) {
      return Array(tensor, kFloat32, name).require_sizes(sizes, name).contiguous();
    };
    factors_ = stacked(factors, {layers(), starts_[kParts]}, "factors");
    norm_weights_ = stacked(norm_weights, {layers(), 2, features}, "norm_weights");
    if (norm_biases) {
      norm_biases_ = stacked(*norm_biases, {layers(), 2, features}, "norm_biases");
    }
  }

  int64_t layers() const { return static_cast<int64_t>(packs_.size()) / kParts; }
  const WeightShape& shape(Part part) const { return packs_[part].weights.shape(); }

  DynamicLinearLayer linear(int64_t layer, Part part, int64_t rows, const float* x, const float* residual,
                            float* y) const {
    const float* const factors = factors_->data<float>() + layer * starts_[kParts] + starts_[part];
    return {
        x,        rows, {factors, true, shape(part).inputs}, packs_[layer * kParts + part].weights, {}, false,
        residual, y};
  }

  // The norms of all layers are numbered in the order in which they run.
  NormParams norm(int64_t index, double eps, bool is_centred) const {
    NormParams norm{};
    norm.features = shape(kProjection).inputs;
    norm.weight = norm_weights_->data<float>() + index * norm.features;
    norm.bias = norm_biases_ ? norm_biases_->data<float>() + index * norm.features : nullptr;
    norm.eps = static_cast<float>(eps);
    norm.is_centred = is_centred;
    return norm;
  }

 private:
  std::vector<PackedArgument> packs_;
  int64_t starts_[kParts + 1] = {};
  std::optional<Array> factors_;
  std::optional<Array> norm_weights_;
  std::optional<Array> norm_biases_;
};

// Runs layers that each compute `x += output(attention(projection(norm(x))))` and then
// `x += last(activation(hidden(norm(x))))`, with rotated rows. It returns `x`, and each layer's longer
// caches.
//
// A layer's row of `factors` joins those of its parts. The norms' weights and biases are [layer, 2, feature].
std::tuple<Tensor, std::vector<Tensor>> decoder_layers(const Tensor& x, std::vector<Tensor> tensors,
                                                       const Tensor& factors, const Tensor& norm_weights,
                                                       const MaybeTensor& norm_biases, double eps,
                                                       bool is_centred, StringHandle name, double alpha,
                                                       double beta, bool is_gated, int64_t head_dim,
                                                       MaybeTensor mask, std::optional<double> scale,
                                                       MaybeTensor cos, MaybeTensor sin) {
  const Activation activation = activation_of(name, alpha, beta);
  require(!tensors.empty() && tensors.size() % kTensorsPerLayer == 0,
          "each decoder layer has four packs and two caches.");
  const Array input = Array(x, kFloat32, "x").contiguous();
  require(input.rank() == 3 && input.count() > 0, "x is [batch, position, feature], and is not empty.");
  const DecoderWeights weights(tensors, factors, norm_weights, norm_biases, input.sizes()[2], is_gated);
  SelfAttention attention{input.sizes()[0], input.sizes()[1], head_dim, std::move(mask), scale,
                          std::move(cos),   std::move(sin)};
  const int64_t rows = attention.batch * attention.positions;
  const int64_t columns = weights.shape(kProjection).outputs;
  const Scratch<float> projected(rows * columns);
  const Scratch<float> middle(input.count());
  const Array attended = Array::empty({rows, weights.shape(kOutput).inputs}, kFloat32);
  const Array y = Array::empty(input.sizes(), kFloat32);
  std::vector<Tensor> caches;
  for (int64_t layer = 0; layer < weights.layers(); ++layer) {
    const float* const states = (layer == 0 ? input : y).data<float>();
    const NormParams first_norm = weights.norm(2 * layer, eps, is_centred);
    DynamicLinearLayer projection =
        weights.linear(layer, kProjection, rows, states, nullptr, projected.data());
    projection.norm = &first_norm;
    run_dynamic_linear(projection);

    Tensor* const own = &tensors[layer * kTensorsPerLayer];
    attention.run(projected.data(), columns, own[kKeys], own[kValues], attended);
    caches.insert(caches.end(), {own[kKeys], own[kValues]});
    run_dynamic_linear(weights.linear(layer, kOutput, rows, attended.data<float>(), states, middle.data()));

    const NormParams second_norm = weights.norm(2 * layer + 1, eps, is_centred);
    DynamicLinearLayer hidden = weights.linear(layer, kHidden, rows, middle.data(), nullptr, nullptr);
    hidden.norm = &second_norm;
    hidden.activation = activation;
    hidden.is_gated = is_gated;
    run_feed_forward(hidden, weights.linear(layer, kLast, rows, nullptr, middle.data(), y.data<float>()));
  }
  return {y.tensor(), std::move(caches)};
}

const Op kOps[] = {
    {"cached_attention" JITQUANT_HEADS_SCHEMA
     "Tensor key_cache, Tensor value_cache, Tensor? mask, float? scale, bool enable_gqa, int repeats, "
     "int[]? shape, bool is_quantized_next, Tensor? cos=None, Tensor? sin=None, int axis=-1, int? half=None) "
     "-> (Tensor?, Tensor?, Tensor?)",
     TORCH_BOX(&cached_attention), kAnyDevice},
    {"decoder_layers(Tensor x, Tensor[] tensors, Tensor factors, Tensor norm_weights, "
     "Tensor? norm_biases, float eps, bool is_centred, " JITQUANT_ACTIVATION_SCHEMA
     ", bool gated, int head_dim, Tensor? mask, float? scale, Tensor? cos, Tensor? sin) -> (Tensor, "
     "Tensor[])",
     TORCH_BOX(&decoder_layers)},
};

}  // namespace

}  // namespace turbo
