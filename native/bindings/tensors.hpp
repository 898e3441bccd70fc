// Turns PyTorch's tensors into memory that the engine can use.
//
// Nothing here is compiled against PyTorch: a tensor is read through DLPack. A plain
// tensor, whose values are simply the bytes at its address in host memory, needs no Python code.
// src/ringway/torch/buffers.py converts any other.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bindings/interpreter.hpp"
#include "bindings/operation.hpp"

namespace ringway::python::torch {

// A torch.dtype as the engine knows it.
struct ElementType {
  PyObject* object;
  Dtype dtype;
  size_t scale;  // how many of the engine's elements make one of PyTorch's
  size_t itemsize;
  uint32_t digest;   // of an opaque dtype
  std::string name;  // of an opaque dtype
};

struct Tensor {
  explicit Tensor(nb::handle given);

  [[nodiscard]] size_t bytes() const { return count * type->itemsize; }

  nb::object object;
  const ElementType* type = nullptr;
  size_t count = 0;
  std::byte* data = nullptr;  // of a plain tensor
  bool is_plain = false;
};

// Several tensors stand for their values, one after another.
using Tensors = std::span<const Tensor>;

// Reads a tensor, which PyTorch may pass in a list of one.
Tensor read_one(nb::handle given);
// Reads a single tensor, or a list that has one for each rank.
std::vector<Tensor> read_whole(nb::handle given, size_t ranks);
nb::list as_list(Tensors tensors);
// Returns the type of the tensors, after checking that they all have the same.
const ElementType& common_type(Tensors first, Tensors second = {});

// The memory of one call.
class Buffers {
 public:
  explicit Buffers(Operation& operation) : operation_(operation) {}

  // Makes the tensors the place of the result. With `keep`, the memory starts with their values.
  std::span<std::byte> use_as_output(Tensors tensors, bool keep = false);
  // Copies the tensors unless they are a single plain one that does not overlap `output`. It may
  // overlap if it starts exactly `allowed_at` bytes into `output`.
  std::byte* use_as_input(Tensors tensors, std::span<std::byte> output = {},
                          std::optional<size_t> allowed_at = std::nullopt);

  // The caller's tensors that the engine uses in place. Only a non-blocking call lists them.
  std::vector<nb::object> in_place;
  // If only PyTorch can write the outputs, as on a GPU, the function that does so after the call.
  nb::object deliver;

 private:
  std::byte* allocate(size_t bytes);
  void use_in_place(const Tensor& tensor);

  Operation& operation_;
};

}  // namespace ringway::python::torch
