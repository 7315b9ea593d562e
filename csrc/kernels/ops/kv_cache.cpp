// The ops that append to a KV cache, truncate it, and select or reorder its sequences.
#include "ops/kv_cache.h"

#include "layers/kv_cache.h"

namespace turbo {

namespace {

// The operands of an append, and the sizes of its result.
struct Append {
  CacheTensor cached;
  CacheTensor appended;
  HeadSizes sizes;

  static std::optional<Append> of(Tensor& cache, const std::optional<HeadTensor<const float>>& appended) {
    const auto cached = viewed_cache(cache);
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
  const auto operands = Append::of(cache, viewed_heads(x, x_view));
  if (!operands || operands->cached.is_float16) {
    return std::nullopt;
  }
  const HeadLayout layout = dense_layout(4, operands->sizes, false);
  Tensor y = empty_floats(layout);
  operands->write_all({layout, y.mutable_data_ptr(), false});
  return y;
}

// A cache with spare positions, whose values are yet to be written.
struct NewCache {
  CacheTensor view;
  Array memory;

  NewCache(const HeadSizes& sizes, bool is_float16)
      : view(CacheHeader::layout_for(sizes), nullptr, is_float16),
        memory(Array::empty({CacheHeader::bytes_for(view) / view.element_bytes()},
                            is_float16 ? ScalarType::Half : kFloat32)) {
    view.data = memory.data<char>() + CacheHeader::kBytes;
    CacheHeader::create(view);
  }

  Tensor tensor() const {
    return view_of(memory.tensor(), view.sizes, view.strides, CacheHeader::kBytes / view.element_bytes());
  }
};

MaybeTensor in_new_memory(const Append& operands, bool is_float16) {
  const NewCache y(operands.sizes, is_float16);
  return operands.write_all(y.view) ? MaybeTensor(y.tensor()) : std::nullopt;
}

MaybeTensor append_in_place(Tensor cache, Tensor x, const Sizes& x_view, bool may_narrow) {
  const auto heads = viewed_heads(x, x_view);
  return heads ? appended_in_place(cache, *heads, may_narrow) : std::nullopt;
}

CacheTensor checked_cache(Tensor& cache) {
  const auto view = viewed_cache(cache);
  require(view && view->rank == 4, "a cache has four axes, and holds float32 or float16 on the CPU.");
  return *view;
}

// Returns each cache without its last `count` positions, which a later append then overwrites.
std::vector<Tensor> truncate_caches(std::vector<Tensor> caches, int64_t count) {
  for (Tensor& cache : caches) {
    CacheTensor view = checked_cache(cache);
    HeadSizes sizes = view.sizes;
    require(count >= 0 && count <= sizes[kPosition], "a cache of ", sizes[kPosition],
            " positions cannot lose ", count, ".");
    if (CacheHeader* const header = header_of(cache, view)) {
      header->move_end(view, -count);
    }
    sizes[kPosition] -= count;
    cache = view_of(cache, sizes, view.strides, 0);
  }
  return caches;
}

// Returns each cache's sequences at `rows`. Unlike those of `index_select`, they have room to grow.
std::vector<Tensor> select_caches(std::vector<Tensor> caches, const Tensor& rows) {
  const Array indices = Array(rows, ScalarType::Long, "rows").contiguous();
  for (Tensor& cache : caches) {
    if (!checked_cache(cache).has_dense_rows()) {
      make_contiguous(cache);
    }
    const CacheTensor view = checked_cache(cache);
    require(view.elements() > 0, "a cache to select from is not empty.");
    HeadSizes sizes = view.sizes;
    sizes[kBatch] = indices.count();
    const NewCache y(sizes, view.is_float16);
    for (int64_t row = 0; row < sizes[kBatch]; ++row) {
      const int64_t index = indices.data<int64_t>()[row];
      require(index >= 0 && index < view.sizes[kBatch], "a cache of ", view.sizes[kBatch],
              " sequences has none at ", index, ".");
      copy_positions(view.sequence(index), y.view.sequence(row), 0);
    }
    cache = y.tensor();
  }
  return caches;
}

// Overwrites the last `count` positions of each sequence with those of the sequence at its place in `rows`.
std::vector<Tensor> reorder_caches(std::vector<Tensor> caches, const Tensor& rows, int64_t count) {
  const Array indices = Array(rows, ScalarType::Long, "rows").contiguous();
  const int64_t batch = indices.count();
  const int64_t* const sources = indices.data<int64_t>();
  require(count >= 0, "count is ", count, ", and cannot be negative.");
  require(std::all_of(sources, sources + batch, [&](int64_t row) { return row >= 0 && row < batch; }),
          "a cache of ", batch, " sequences has none at one of the rows.");
  for (Tensor& cache : caches) {
    const CacheTensor given = checked_cache(cache);
    require(given.sizes[kBatch] == batch, "a cache to reorder has one sequence for each row.");
    if (given.strides[kFeature] != 1 || given.strides[kPosition] != given.sizes[kFeature] ||
        given.strides[kBatch] == 0) {
      make_contiguous(cache);
    }
    CacheTensor view = checked_cache(cache);
    view.data = cache.mutable_data_ptr();
    reorder_sequences(view, sources, std::min(count, view.sizes[kPosition]));
  }
  return caches;
}

// An exported program uses torch's ops in place of these.
const Op kOps[] = {
    {"append(Tensor cache, Tensor x, int[] x_view) -> Tensor?", TORCH_BOX(&append), kAnyDevice},
    {"append_in_place(Tensor cache, Tensor x, int[] x_view, bool may_narrow) -> Tensor?",
     TORCH_BOX(&append_in_place), kAnyDevice},
    {"truncate_caches(Tensor[] caches, int count) -> Tensor[]", TORCH_BOX(&truncate_caches), kAnyDevice},
    {"select_caches(Tensor[] caches, Tensor rows) -> Tensor[]", TORCH_BOX(&select_caches), kAnyDevice},
    {"reorder_caches(Tensor[] caches, Tensor rows, int count) -> Tensor[]", TORCH_BOX(&reorder_caches),
     kAnyDevice},
};

}  // namespace

MaybeTensor appended_in_place(Tensor& cache, const HeadTensor<const float>& x, bool may_narrow) {
  auto operands = Append::of(cache, x);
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

}  // namespace turbo
