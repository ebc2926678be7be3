// The two ends of an all-reduce. A part's buffer has room for whole vectors.
#pragma once

#include "vector.h"

namespace shardline {
namespace {

template <class Body>
void with_float_type(Storage storage, const Body& body) {
  if (storage == Storage::f16) return body(Half{});
  if (storage == Storage::bf16) return body(Brain{});
  body(float{});
}

void write_part(const float* x, int count, Storage storage, void* part) {
  with_float_type(storage, [&]<class T>(T) {
    for (int i = 0; i < count; i += kLanes)
      store(static_cast<T*>(part) + i, load_some(x + i, count - i));
  });
}

void add_part(const void* part, int count, Storage storage, bool first, float* sum) {
  with_float_type(storage, [&]<class T>(T) {
    for (int i = 0; i < count; i += kLanes) {
      const F value = load(static_cast<const T*>(part) + i);
      store_some(sum + i, first ? value : load_some(sum + i, count - i) + value, count - i);
    }
  });
}

}  // namespace
}  // namespace shardline
