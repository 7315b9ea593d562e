// A language model's head that computes exactly only the outputs that may be among the highest.
//
// The high nibbles of the weights take half as long to read, and give an upper bound for each output. NR
// blocks are then computed in full if their bound reaches the best outputs so far.
#pragma once

#include "layers/dynamic_linear.h"

namespace turbo {

int64_t high_nibble_bytes(const WeightShape& shape);
// The weights must be those of a linear layer, with 8 bits.
void pack_high_nibbles(const PackedWeights& weights, uint8_t* nibbles);

struct Shortlist {
  const uint8_t* nibbles;
  // Each row has this many exact outputs that are above all inexact ones. `excluded` outputs do not count.
  int64_t best;
  // This is nonzero for each output that is excluded.
  const uint8_t* excluded;
};

// The layer has no activation, gate, residual or norm. An inexact output is at least the exact one, unless
// the low nibbles add more than six standard deviations to it.
void run_shortlisted_linear(const DynamicLinearLayer& layer, const Shortlist& shortlist);

}  // namespace turbo
