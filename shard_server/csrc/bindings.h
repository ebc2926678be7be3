// What the files of Python bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

namespace nb = nanobind;

namespace shardline {

using Array = nb::ndarray<nb::device::cpu>;
using MaybeArray = std::optional<Array>;

template <class T>
T* data(const Array& array) {
  return static_cast<T*>(array.data());
}
template <class T>
T* data(const MaybeArray& array) {
  return array ? data<T>(*array) : nullptr;
}
inline int size(const Array& array, int axis) { return static_cast<int>(array.shape(axis)); }
inline int stride(const Array& array) { return static_cast<int>(array.stride(0)); }

void bind_matrix(nb::module_& m);

}  // namespace shardline
