// Compiled once for each instruction set, with that set's flags.
#include "compute/attention.h"
#include "compute/combine.h"
#include "compute/float_rows.h"
#include "compute/peak.h"
#include "compute/pixels.h"
#include "compute/product.h"
#include "compute/rows.h"
#include "compute/sliding.h"

#ifdef JITQUANT_HAS_MATRIX_UNIT
#include "compute/matrix_unit.h"
#endif

#define JITQUANT_QUOTE(name) #name
#define JITQUANT_NAME_OF(set) JITQUANT_QUOTE(set)

namespace turbo::JITQUANT_SET {

Kernels make_kernels() {
  Kernels kernels{};
  kernels.name = JITQUANT_NAME_OF(JITQUANT_SET);
  kernels.tile_rows = kTileRows;
  kernels.multiply = multiply<WholeSums<SharedQuads>>;
  kernels.multiply_depthwise = multiply<WholeSums<OwnQuads>>;
  kernels.slide_depthwise = slide_depthwise;
  kernels.multiply_4bit = multiply<GroupSums>;
  kernels.interleave = interleave_pixels;
  kernels.multiply_at_peak = multiply_at_peak;
  kernels.combine = combine;
  kernels.maximum_of = maximum_of<>;
  kernels.add_up = add_up;
  kernels.blend = blend;
  kernels.transform_row = transform_row;
  kernels.quantize_row = quantize_row;
  kernels.sum_groups = sum_groups;
  kernels.pack_keys = pack_keys;
  kernels.attend = attend;
  kernels.attend_directly = attend_directly;
  kernels.normalize = normalize;
  kernels.turn_pairs = turn_pairs;
  kernels.step_lstm = step_lstm;
  kernels.step_gru = step_gru;
#ifdef JITQUANT_HAS_MATRIX_UNIT
  kernels.has_matrix_unit = true;
  kernels.tile_rows = kMatrixRows;
  kernels.multiply = multiply_on_unit;
#endif
  return kernels;
}

}  // namespace turbo::JITQUANT_SET
