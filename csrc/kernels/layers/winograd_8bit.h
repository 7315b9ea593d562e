// A 3x3 convolution of stride 1 by Winograd's F(2x2, 3x3), with both operands rounded to 8 bits after their
// transforms. Unlike the exact form, it does not give the GEMM's bits, so it is an op of its own.
#pragma once

#include "layers/packed_weights.h"
#include "layers/post_ops.h"
#include "layers/winograd_tiling.h"

namespace turbo {

// The input channels must be a multiple of this, so that no vector is partly used.
constexpr int64_t kWinograd8InputStep = kMaxVectorBytes / 2;

struct Winograd8Layer {
  WinogradTiling tiling;
  // These are the transformed weights, as a linear layer whose outputs are [N tile, product, channel]. Each N
  // tile has kMaxNTile channels.
  PackedWeights weights;
  PostOps post_ops;
};

void convolve(const Winograd8Layer& layer);

}  // namespace turbo
