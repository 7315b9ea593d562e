// The op for 2-d convolutions in a row, with the concatenation of channels before them.
#include "layers/convolution_chain.h"

#include <sstream>

#include "ops/convolution.h"
#include "ops/exported.h"

namespace turbo {

namespace {

// `windows` has these for each layer: its outputs, and a pair each for its size, stride, padding and
// dilation.
constexpr size_t kWindowEntries = 9;

struct LayerArguments {
  PackedArgument weights;
  QParams input_qparams;
  Activation activation;
  Sizes stride;
  Sizes padding;
  Sizes dilation;
};

// Returns the chain without its post-ops, unless a window can lie wholly in the padding.
std::optional<ConvolutionChain> chain_of(const std::vector<ImageArray>& parts,
                                         const std::vector<LayerArguments>& layers) {
  ConvolutionChain chain;
  ImageView x = parts[0].image();
  x.channels = 0;
  for (const ImageArray& part : parts) {
    chain.parts.push_back(part.image());
    x.channels += part.image().channels;
  }
  for (const LayerArguments& layer : layers) {
    const WindowAxes axes =
        checked_windows(x, layer.weights, layer.stride, layer.padding, layer.dilation, std::nullopt);
    if (axes[1].padding >= axes[1].dilated_size()) {
      return std::nullopt;
    }
    chain.layers.push_back({layer.input_qparams, axes[1], axes[2], layer.weights.weights, layer.activation});
    x = {nullptr, {}, x.batch, axes[1].output, axes[2].output, layer.weights.weights.shape().outputs};
  }
  return chain;
}

Tensor run_whole(const std::vector<MaybeQuantized>& parts, int64_t dim,
                 const std::vector<LayerArguments>& layers, const PostOpArguments& last) {
  const QParams& joined = layers[0].input_qparams;
  MaybeQuantized x = parts.size() == 1 && parts[0].qparams == joined ? parts[0] : cat_op(parts, dim, joined);
  for (auto layer = layers.begin(); layer != layers.end(); ++layer) {
    const bool is_last = layer + 1 == layers.end();
    const QParams next = is_last ? QParams{} : (layer + 1)->input_qparams;
    x = {convolution_op(x, layer->weights, layer->stride, layer->padding, layer->dilation,
                        is_last ? last : PostOpArguments{layer->activation, OutputSpec(next), {}}),
         next};
  }
  return x.array.tensor();
}

Tensor run(const std::vector<MaybeQuantized>& parts, int64_t dim, const std::vector<LayerArguments>& layers,
           const PostOpArguments& last) {
  std::vector<ImageArray> images;
  for (const MaybeQuantized& part : parts) {
    const int64_t rank = part.array.rank();
    const bool joins_channels = rank == parts[0].array.rank() && (dim == -3 || dim == rank - 3);
    if (!joins_channels || part.array.count() == 0) {
      return run_whole(parts, dim, layers, last);
    }
    const int64_t channels = images.emplace_back(part, 2).image().channels;
    part.array.require_sizes(images[0].sizes_for(channels, images[0].lengths()), "a part");
  }
  std::optional<ConvolutionChain> chain = chain_of(images, layers);
  if (!chain || band_height_of(*chain) == chain->layers.back().vertical.output) {
    return run_whole(parts, dim, layers, last);
  }
  const ChainedLayer& end = chain->layers.back();
  const Sizes sizes =
      images[0].sizes_for(end.weights.shape().outputs, {1, end.vertical.output, end.horizontal.output});
  const auto compute = [&](const PostOps& post_ops) {
    chain->post_ops = post_ops;
    convolve(*chain, band_height_of(*chain));
  };
  return last.run(sizes, images[0].strides_for(sizes), compute).array.tensor();
}

Tensor convolution_chain(const std::vector<Tensor>& tensors, int64_t dim, const std::vector<double>& scales,
                         const Sizes& zero_points, const Sizes& windows, StringHandle names,
                         const std::vector<double>& alphas, const std::vector<double>& betas,
                         std::optional<double> scale, int64_t zero_point,
                         const std::optional<Tensor>& residual, double residual_scale,
                         int64_t residual_zero_point, bool residual_last) {
  std::istringstream activations(take_string(names));
  require(tensors.size() > alphas.size() && !alphas.empty(),
          "a chain needs at least one part and one layer.");
  const size_t part_count = tensors.size() - alphas.size();
  require(scales.size() == tensors.size() && zero_points.size() == scales.size(),
          "a chain needs a scale and a zero point for each part, and then for each layer's input.");
  require(windows.size() == kWindowEntries * alphas.size() && betas.size() == alphas.size(),
          "each layer of a chain needs ", kWindowEntries, " entries in windows, an alpha and a beta.");
  std::vector<MaybeQuantized> parts;
  parts.reserve(part_count);
  for (size_t index = 0; index < part_count; ++index) {
    parts.push_back({Array(tensors[index], kUInt8, "a part"), qparams_of(scales[index], zero_points[index])});
  }
  std::vector<LayerArguments> layers;
  for (size_t index = 0; index < alphas.size(); ++index) {
    const int64_t* window = &windows[index * kWindowEntries];
    std::string name;
    activations >> name;
    layers.push_back({PackedArgument(tensors[part_count + index]),
                      qparams_of(scales[parts.size() + index], zero_points[parts.size() + index]),
                      activation_of(name, alphas[index], betas[index]),
                      {window[3], window[4]},
                      {window[5], window[6]},
                      {window[7], window[8]}});
    const Sizes sizes = layers.back().weights.weight_sizes();
    require(sizes == Sizes{window[0], sizes[1], window[1], window[2]},
            "windows does not describe weights of the sizes ", sizes, ".");
  }
  return run(parts, dim, layers,
             {layers.back().activation,
              {scale, zero_point},
              residual_of(residual, residual_scale, residual_zero_point),
              residual_last});
}

// `tensors` has the parts that are joined, and then each layer's pack. `activations` has each layer's name,
// with spaces between them.
const ExportedOp kOp(
    "convolution_chain(Tensor[] tensors, int dim, float[] scales, int[] zero_points, int[] windows, "
    "str activations, float[] alphas, float[] betas, " JITQUANT_OUTPUT_SCHEMA ", " JITQUANT_RESIDUAL_SCHEMA
    ") -> Tensor",
    overloads<TORCH_BOX(&convolution_chain)>());

}  // namespace

}  // namespace turbo
