// The ops that append to a KV cache, and that truncate one.
#include "layers/kv_cache.h"

#include "ops/float_operands.h"

namespace turbo {

namespace {

// The operands of an append, and the sizes of its result.
struct Append {
  CacheTensor cached;
  CacheTensor appended;
  HeadSizes sizes;

  static std::optional<Append> of(Tensor& cache, Tensor& x, const Sizes& x_view) {
    const auto cached = viewed_cache(cache);
    const auto appended = viewed_heads(x, x_view);
    if (!cached || !appended || cached->rank != 4 || appended->rank != 4) {
      return std::nullopt;
    }
    HeadSizes sizes = cached->sizes;
    sizes[kPosition] = appended->sizes[kPosition];
    if (sizes != appended->sizes || appended->elements() == 0 || !cached->has_dense_rows() ||
        !appended->has_dense_rows()) {
      return std::nullopt;
    }
    sizes[kPosition] += cached->sizes[kPosition];
    return Append{*cached, *appended, sizes};
  }

  bool write_new(const CacheTensor& y) const { return copy_positions(appended, y, cached.sizes[kPosition]); }
  bool write_all(const CacheTensor& y) const { return copy_positions(cached, y, 0) && write_new(y); }
};

Tensor view_of(const Tensor& x, const HeadSizes& sizes, const HeadSizes& strides, int64_t offset) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(x.get(), 4, sizes.data(), strides.data(), offset, &handle));
  return Tensor(handle);
}

// This also points `view` at memory that may be written, which a copy-on-write tensor gets only now.
CacheHeader* header_of(const Tensor& cache, CacheTensor& view) {
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(cache.get(), &bytes));
  if (view.elements() == 0 || cache.storage_offset() * view.element_bytes() < CacheHeader::kBytes) {
    return nullptr;
  }
  view.data = cache.mutable_data_ptr();
  return CacheHeader::of(view, static_cast<char*>(view.data) - cache.storage_offset() * view.element_bytes(),
                         bytes);
}

MaybeTensor append(Tensor cache, Tensor x, const Sizes& x_view) {
  const auto operands = Append::of(cache, x, x_view);
  if (!operands || operands->cached.is_float16) {
    return std::nullopt;
  }
  const HeadLayout layout = dense_layout(4, operands->sizes, false);
  Tensor y = empty_floats(layout);
  operands->write_all({layout, y.mutable_data_ptr(), false});
  return y;
}

MaybeTensor in_new_memory(const Append& operands, bool is_float16) {
  CacheTensor y{CacheHeader::layout_for(operands.sizes), nullptr, is_float16};
  const Array memory =
      Array::empty({CacheHeader::bytes_for(y) / y.element_bytes()}, is_float16 ? ScalarType::Half : kFloat32);
  y.data = memory.data<char>() + CacheHeader::kBytes;
  CacheHeader::create(y);
  if (!operands.write_all(y)) {
    return std::nullopt;
  }
  return view_of(memory.tensor(), y.sizes, y.strides, CacheHeader::kBytes / y.element_bytes());
}

// An empty cache becomes float16 if `may_narrow` is true. It changes to float32 for good at a value that does
// not fit.
MaybeTensor append_in_place(Tensor cache, Tensor x, const Sizes& x_view, bool may_narrow) {
  auto operands = Append::of(cache, x, x_view);
  if (!operands) {
    return std::nullopt;
  }
  CacheTensor& cached = operands->cached;
  CacheHeader* const header = header_of(cache, cached);
  if (header != nullptr && header->move_end(cached, operands->appended.sizes[kPosition]) &&
      operands->write_new(cached)) {
    return view_of(cache, operands->sizes, cached.strides, 0);
  }
  const bool narrows = cached.elements() == 0 ? may_narrow : cached.is_float16;
  const MaybeTensor narrow = narrows ? in_new_memory(*operands, true) : std::nullopt;
  return narrow ? narrow : in_new_memory(*operands, false);
}

// Returns each cache without its last `count` positions, which a later append then overwrites.
std::vector<Tensor> truncate_caches(std::vector<Tensor> caches, int64_t count) {
  for (Tensor& cache : caches) {
    auto view = viewed_cache(cache);
    require(view && view->rank == 4, "a cache has four axes, and holds float32 or float16 on the CPU.");
    HeadSizes sizes = view->sizes;
    require(count >= 0 && count <= sizes[kPosition], "a cache of ", sizes[kPosition],
            " positions cannot lose ", count, ".");
    if (CacheHeader* const header = header_of(cache, *view)) {
      header->move_end(*view, -count);
    }
    sizes[kPosition] -= count;
    cache = view_of(cache, sizes, view->strides, 0);
  }
  return caches;
}

// An exported program uses torch's ops in place of these.
const Op kOps[] = {
    {"append(Tensor cache, Tensor x, int[] x_view) -> Tensor?", TORCH_BOX(&append), kAnyDevice},
    {"append_in_place(Tensor cache, Tensor x, int[] x_view, bool may_narrow) -> Tensor?",
     TORCH_BOX(&append_in_place), kAnyDevice},
    {"truncate_caches(Tensor[] caches, int count) -> Tensor[]", TORCH_BOX(&truncate_caches), kAnyDevice},
};

}  // namespace

}  // namespace turbo
