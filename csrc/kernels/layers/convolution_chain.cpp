#include "layers/convolution_chain.h"

#include <cstring>
#include <deque>

#include "layers/elementwise.h"
#include "layers/gemm_partition.h"

namespace turbo {

namespace {

// The rows that a band adds to all the tensors between layers take about this much memory.
constexpr int64_t kBandBytes = 512 * 1024;

int64_t channels_of(const ChainedLayer& layer) {
  const WeightShape& shape = layer.weights.shape();
  return shape.groups * shape.inputs;
}

int64_t row_bytes_of(const ChainedLayer& layer) { return layer.horizontal.input * channels_of(layer); }

bool reads_in_place(const ConvolutionChain& chain, size_t layer) {
  return layer == 0 && chain.parts.size() == 1 && chain.parts[0].qparams == chain.layers[0].input_qparams;
}

// Some rows of a layer's input. Those that the next band reads again are kept.
struct HeldRows {
  Scratch<uint8_t> data;
  Range rows{};

  explicit HeldRows(int64_t bytes) : data(bytes) {}
};

class Worker {
 public:
  Worker(const ConvolutionChain& chain, int64_t band_height) : chain_(chain) {
    int64_t height = band_height;
    for (size_t index = chain.layers.size(); index-- > 0;) {
      const ChainedLayer& layer = chain.layers[index];
      height = std::min(inputs_of(layer.vertical, {0, height}).size(), layer.vertical.input);
      inputs_.emplace_front(reads_in_place(chain, index) ? 0 : height * row_bytes_of(layer));
    }
  }

  // The bands of one image must come in order.
  void run(int64_t image, Range rows) {
    if (image != image_) {
      image_ = image;
      std::for_each(inputs_.begin(), inputs_.end(), [](HeldRows& held) { held.rows = {}; });
    }
    const ChainedLayer& last = chain_.layers.back();
    const int64_t first =
        (image * last.vertical.output + rows.begin) * last.horizontal.output * last.weights.shape().outputs;
    const auto bytes = [=](bool is_float) { return first * (is_float ? int64_t{sizeof(float)} : 1); };
    PostOps post_ops = chain_.post_ops;
    post_ops.output.data = static_cast<char*>(post_ops.output.data) + bytes(post_ops.output.is_float);
    if (InputView& residual = post_ops.residual; residual.data != nullptr) {
      residual.data = static_cast<const char*>(residual.data) + bytes(residual.is_float);
    }
    compute(chain_.layers.size() - 1, rows, post_ops);
  }

 private:
  // NOLINTBEGIN(misc-no-recursion)
  void compute(size_t index, Range rows, const PostOps& post_ops) {
    const ChainedLayer& layer = chain_.layers[index];
    const Range read = inputs_of(layer.vertical, rows);
    const Range inside = without_padding(layer.vertical, read);
    WindowAxis vertical = layer.vertical;
    vertical.input = inside.size();
    vertical.output = rows.size();
    vertical.padding = inside.begin - read.begin;
    const ImageView x{input_of(index, inside), layer.input_qparams,    1,
                      inside.size(),           layer.horizontal.input, channels_of(layer)};
    convolve(ConvolutionLayer{x, vertical, layer.horizontal, layer.weights, post_ops, {}});
  }

  const uint8_t* input_of(size_t index, Range rows) {
    const ChainedLayer& layer = chain_.layers[index];
    const int64_t row_bytes = row_bytes_of(layer);
    if (reads_in_place(chain_, index)) {
      return chain_.parts[0].data + (image_ * layer.vertical.input + rows.begin) * row_bytes;
    }
    HeldRows& held = inputs_[index];
    const Range fresh{std::max(rows.begin, held.rows.end), rows.end};
    const int64_t kept_bytes = (fresh.begin - rows.begin) * row_bytes;
    if (kept_bytes > 0) {
      std::memmove(held.data.data(), &held.data[(rows.begin - held.rows.begin) * row_bytes], kept_bytes);
    }
    held.rows = rows;
    const OutputView output{held.data.data() + kept_bytes, false, layer.input_qparams};
    if (fresh.size() > 0) {
      index == 0 ? join(fresh, output)
                 : compute(index - 1, fresh, {chain_.layers[index - 1].activation, output, {}});
    }
    return held.data.data();
  }
  // NOLINTEND(misc-no-recursion)

  void join(Range rows, OutputView output) const {
    const int64_t channels = channels_of(chain_.layers[0]);
    for (const ImageView& part : chain_.parts) {
      const uint8_t* first = part.data + (image_ * part.height + rows.begin) * part.width * part.channels;
      run_elementwise({{rows.size() * part.width, part.channels},
                       {{first, false, part.qparams}, {part.channels, 1}},
                       {},
                       {},
                       {},
                       output,
                       {channels, 1}});
      output.data = static_cast<uint8_t*>(output.data) + part.channels;
    }
  }

  const ConvolutionChain& chain_;
  std::deque<HeldRows> inputs_;
  int64_t image_ = -1;
};

}  // namespace

int64_t band_height_of(const ConvolutionChain& chain) {
  int64_t bytes = 0;
  for (size_t index = 0; index < chain.layers.size(); ++index) {
    const ChainedLayer& layer = chain.layers[index];
    bytes += reads_in_place(chain, index) ? 0 : layer.vertical.input * row_bytes_of(layer);
  }
  const int64_t height = chain.layers.back().vertical.output;
  // Each band has a fixed cost, which two would not repay.
  if (bytes <= 2 * kBandBytes) {
    return height;
  }
  return std::min(height, round_up(divide_up(height, divide_up(bytes, kBandBytes)), kWinogradOutputs));
}

void convolve(const ConvolutionChain& chain, int64_t band_height) {
  const int64_t batch = chain.parts[0].batch;
  const int64_t height = chain.layers.back().vertical.output;
  int64_t cycles = 0;
  for (const ChainedLayer& layer : chain.layers) {
    cycles += gemm_cycles(batch * layer.vertical.output * layer.horizontal.output, layer.weights.shape());
  }
  // A shard computes its first band's overlap again, so it should have several bands.
  parallel_run_with_stealing(cycles, batch * height / band_height / 4, [&](Shard shard) {
    const SerialScope serial;
    Worker worker(chain, band_height);
    const Range own = shard.range_of(batch * height, kWinogradOutputs);
    for (int64_t row = own.begin, count = 0; row < own.end; row += count) {
      count = std::min({band_height, own.end - row, height - row % height});
      worker.run(row / height, {row % height, row % height + count});
    }
  });
}

}  // namespace turbo
