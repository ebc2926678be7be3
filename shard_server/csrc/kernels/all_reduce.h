// The arithmetic of the shared-memory all-reduce. write_partial converts a rank's partial sum to
// the type that is sent, and add_partial adds a received one to the total, or starts the total if
// it is the first. `partial` must be padded to whole vectors.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

template <class Body>
void with_float_type(Storage storage, const Body& body) {
  if (storage == Storage::f16) return body(Half{});
  if (storage == Storage::bf16) return body(BFloat16{});
  body(float{});
}

void write_partial(const float* x, int count, Storage storage, void* partial) {
  with_float_type(storage, [&]<class T>(T) {
    for (int i = 0; i < count; i += kLanes)
      store(static_cast<T*>(partial) + i, load_n(x + i, count - i));
  });
}

void add_partial(const void* partial, int count, Storage storage, bool first, float* sum) {
  with_float_type(storage, [&]<class T>(T) {
    for (int i = 0; i < count; i += kLanes) {
      const F value = load(static_cast<const T*>(partial) + i);
      store_n(sum + i, first ? value : load_n(sum + i, count - i) + value, count - i);
    }
  });
}

}  // namespace
}  // namespace shardline
