// The values that tests hold on the host, and a seeded source of them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "nativeops/nativeops.h"

namespace nops::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

using Shape = std::vector<int64_t>;
using Bytes = std::vector<uint8_t>;

// A dense row-major array. A double holds every float32 and int32 exactly, so one type serves
// inputs, outputs and float64 references; `dtype` says how it is handed to the library.
struct Array {
  int32_t dtype = NOPS_ABSENT;
  Shape shape;
  std::vector<double> values;

  [[nodiscard]] bool present() const { return dtype != NOPS_ABSENT; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(values.size()); }

  double& operator()(int64_t i) { return values[i]; }
  double& operator()(int64_t i, int64_t j) { return values[i * shape[1] + j]; }
  double& operator()(int64_t i, int64_t j, int64_t k) {
    return values[(i * shape[1] + j) * shape[2] + k];
  }
  const double& operator()(int64_t i) const { return values[i]; }
  const double& operator()(int64_t i, int64_t j) const { return values[i * shape[1] + j]; }
  const double& operator()(int64_t i, int64_t j, int64_t k) const {
    return values[(i * shape[1] + j) * shape[2] + k];
  }

  // Indices first .. first + count - 1 of an axis. An absent array stays absent.
  [[nodiscard]] Array slice(int axis, int64_t first, int64_t count) const;
  // Rounds to float32, so that the library and a reference see the same input.
  void round();
};

Array filled(const Shape& shape, double value, int32_t dtype = NOPS_FLOAT32);
Array floats(const Shape& shape, const std::vector<double>& values);
Array ints(const Shape& shape, const std::vector<double>& values);
Array ints(const std::vector<double>& values);

// float16 and bfloat16 from their definitions, apart from the library's conversions.
double half_value(int32_t dtype, uint16_t bits);
uint16_t nearest_half(int32_t dtype, double value);
// The values rounded to a 16-bit dtype, which the result has.
Array narrowed(Array array, int32_t dtype);

int64_t element_count(const Shape& shape);
std::string to_text(const Shape& shape);
// "(t, b, d)" for an index into the values.
std::string position(const Shape& shape, int64_t flat);

// The outputs of a call or a reference, by argument name.
struct Results {
  std::string origin;  // for failure messages
  std::map<std::string, Array> arrays;
  Bytes buffer;           // `saved` or `packed`
  std::string plan = {};  // nops_context_info.last_plan

  [[nodiscard]] bool has(const std::string& name) const { return arrays.contains(name); }
  const Array& operator[](const std::string& name) const;
  [[nodiscard]] Array optional(const std::string& name) const;
  // Sequence b of each array: the second axis of (T, B, ...) and the first of the others.
  [[nodiscard]] Results only(int64_t b, bool matrices_have_frames) const;
};

// A file of tests/vectors, or of the folder NATIVEOPS_TEST_VECTORS.
Results load_vectors(const std::string& name);
std::string read_file(const std::string& path);
// Empty if the variable is unset.
std::string environment(const char* name);

// SplitMix64. The standard distributions differ between C++ libraries, so none is used.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  int32_t between(int64_t low, int64_t high);  // both included
  int32_t pick(std::initializer_list<int32_t> choices);
  double uniform();
  double normal();
  bool chance(double probability) { return uniform() < probability; }
  Array normals(const Shape& shape, double scale = 1);
  Array integers(const Shape& shape, int64_t low, int64_t high, int32_t dtype = NOPS_INT32);
  std::vector<int32_t> permutation(int32_t count);

 private:
  uint64_t state_;
};

}  // namespace nops::test
