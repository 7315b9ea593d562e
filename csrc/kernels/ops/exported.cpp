#include "ops/exported.h"

#include "ops/arguments.h"

namespace turbo {

namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

std::string exported_schema(std::string schema, bool has_pack) {
  for (size_t at = schema.rfind("int[]"); at != std::string::npos; at = schema.rfind("int[]")) {
    schema.replace(at, 1, "SymI");
  }
  const size_t end = schema.find(") -> ");
  // Only the first result says that a call was declined.
  const size_t first_result = schema.find("Tensor", end);
  if (schema.compare(first_result, 7, "Tensor?") == 0) {
    schema.erase(first_result + 6, 1);
  }
  schema.insert(end, has_pack ? ", *, int[] weight_sizes, int[] dim_order" : ", *, int[] dim_order");
  return schema.insert(schema.find('('), ".exported");
}

Sizes strides_in_order(const Sizes& sizes, const Sizes& dim_order) {
  const auto rank = static_cast<int64_t>(sizes.size());
  Sizes strides(rank);
  bool is_valid = dim_order.size() == sizes.size();
  int64_t stride = 1;
  for (auto axis = dim_order.rbegin(); is_valid && axis != dim_order.rend(); ++axis) {
    is_valid = *axis >= 0 && *axis < rank && strides[*axis] == 0;
    if (is_valid) {
      strides[*axis] = stride;
      stride *= std::max<int64_t>(sizes[*axis], 1);
    }
  }
  require(is_valid, "dim_order must list each axis of a result of sizes ", sizes, " once, but is ", dim_order,
          ".");
  return strides;
}

}  // namespace

ExportedOp::ExportedOp(const std::string& schema, const Overloads& kernels, const char* dispatch_key)
    : plain_(schema, kernels.plain, dispatch_key),
      exported_(exported_schema(schema, kernels.has_pack), kernels.exported, dispatch_key) {}

void run_exported(Op::Boxed kernel, int pack_position, StableIValue* stack, uint64_t arguments,
                  uint64_t results) {
  const auto dim_order = to<Sizes>(stack[--arguments]);
  Sizes weight_sizes;
  std::optional<Tensor> packed;
  if (pack_position != kNoPack) {
    weight_sizes = to<Sizes>(stack[--arguments]);
    packed = to<Tensor>(stack[pack_position]);
    stack[pack_position] = from(*packed);
  }
  // The kernel frees the other arguments, so nothing may throw before it.
  kernel(stack, arguments, results);
  const Array y(to<Tensor>(stack[0]));
  if (packed) {
    const Sizes actual = PackedArgument(*packed).weight_sizes();
    require(actual == weight_sizes, "this program was exported with weights of sizes ", weight_sizes,
            ", but was given ", actual, ".");
  }
  stack[0] = from(y.with_strides(strides_in_order(y.sizes(), dim_order)).tensor());
}

}  // namespace turbo
