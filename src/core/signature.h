// Signature tables: each tensor argument's name, dtype, symbolic shape, direction and layout.
// Validation, the checked mode and the C API's descriptions are written once, over these tables.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "nativeops/nativeops.h"
#include "src/core/tensor.h"

namespace nops {

// A symbolic shape such as "T, 4H, L+1, 2". Symbols are capital letters; "?" is any extent.
struct Shape {
  struct Axis {
    int32_t factor = 0;
    char symbol = 0;
    int32_t extra = 0;
  };
  const char* text;
  std::array<Axis, 4> axes{};
  int32_t rank = 1;

  constexpr Shape(const char* shape) : text(shape) {  // NOLINT(google-explicit-constructor)
    for (const char* c = shape; *c != 0; ++c) {
      if (*c == ',') {
        ++rank;
      } else if (*c >= '0' && *c <= '9') {
        Axis& axis = axes[rank - 1];
        (axis.symbol == 0 ? axis.factor : axis.extra) = *c - '0';
      } else if (*c != ' ' && *c != '+') {
        axes[rank - 1].symbol = *c;
      }
    }
  }
};

enum class Use : uint8_t { kUnused, kIn, kOptionalIn, kOut, kOptionalOut };

// The first three are the values of NOPS_LAYOUT_*.
enum class Layout : uint8_t {
  kStrided,
  kDenseRows,   // the last stride is 1
  kBlasMatrix,  // row-major or column-major
  kBuffer,      // dense and 16-byte aligned; its size is the operation's to check
};

// What the checked mode lets pass outside padding.
enum class Values : uint8_t {
  kFinite,
  kCosts,   // +inf too
  kScores,  // the infinity that means "impossible" for the call's kind
};

// A set of dtypes.
struct Dtypes {
  uint32_t bits;
  template <class... Each>
  constexpr Dtypes(Each... each)
      : bits(((1U << each) | ...)) {}  // NOLINT(google-explicit-constructor)
  [[nodiscard]] bool has(int32_t dtype) const {
    return is_dtype(dtype) && (bits >> dtype & 1) != 0;
  }
};
inline constexpr Dtypes kFloat = NOPS_FLOAT32;
inline constexpr Dtypes kInt = NOPS_INT32;
inline constexpr Dtypes kByte = NOPS_UINT8;
inline constexpr Dtypes kAnyFloat = {NOPS_FLOAT32, NOPS_FLOAT16, NOPS_BFLOAT16};
inline constexpr Dtypes kAnyDtype = {NOPS_FLOAT32, NOPS_INT32, NOPS_UINT8, NOPS_FLOAT16,
                                     NOPS_BFLOAT16};

struct Argument {
  const char* name;
  size_t offset;
  Dtypes dtypes;
  Shape shape;
  std::array<Use, 2> use;  // by entry point: the operation, then its gradient
  Layout layout = Layout::kStrided;
  Values values = Values::kFinite;
  const char* may_be = nullptr;  // the input that this output may be, in an in-place call

  // d_x is the gradient of x.
  [[nodiscard]] constexpr const char* gradient_of() const {
    return name[0] == 'd' && name[1] == '_' ? name + 2 : nullptr;
  }
};

// A field that is no tensor. The operation checks its value.
struct Option {
  const char* name;
  size_t offset;
  int32_t type;  // NOPS_ARGUMENT_*
  Use use = Use::kOptionalIn;
  const char* choices = nullptr;
  const char* symbol = nullptr;  // of shapes, where the value is its extent
};

// One argument struct.
struct Tables {
  std::span<const Argument> tensors;
  std::span<const Option> options;
  const char* saved_bytes = nullptr;  // as in nops_entry_point
};

// The tables are in this namespace.
namespace signatures {
using enum Use;
using enum Layout;
using enum Values;
}  // namespace signatures

// The first two fields of an Argument or an Option.
#define NOPS_FIELD(Struct, field) #field, offsetof(Struct, field)
// Options of many tables. Each table defines F(field) as NOPS_FIELD for its struct.
#define NOPS_KIND \
  { F(kind), NOPS_ARGUMENT_INT32, kIn, "cost=1 log_prob=2 logits=3" }
#define NOPS_STREAM \
  { F(stream), NOPS_ARGUMENT_STREAM }

enum class Purpose : uint8_t {
  kQuery,  // shapes only: no data, no buffers, and outputs may be absent
  kCount,  // a builder's inputs, with their data
  kRun,
};

// Checks one argument struct against a table. Arguments earlier in the table bind the symbols.
class Signature {
 public:
  // `args` is the library's own copy. Tensors that the call does not use are made absent in it, and
  // strides that address nothing are made harmless. `prefix` goes before each name in messages.
  Signature(std::span<const Argument> table, void* args, int entry = 0, const char* prefix = "");

  void bind(char symbol, int64_t extent) { extents_[symbol - 'A'] = extent; }
  // Reads `symbol` as `other` in every shape, so that no message names it.
  void rename(char symbol, char other) { renamed_ = {symbol, other}; }
  void allow_in_place() { in_place_ = true; }
  void check(Purpose purpose, int32_t memory = NOPS_MEMORY_HOST);
  // After `check` on both: no output of either may share memory with an argument of the other.
  void check_apart_from(const Signature& other, const char* other_name) const;

  // 0 for a symbol that no argument has bound.
  [[nodiscard]] int64_t extent(char symbol) const {
    return std::max<int64_t>(extents_[name_of(symbol) - 'A'], 0);
  }
  [[nodiscard]] std::span<const Argument> table() const { return table_; }
  [[nodiscard]] nops_tensor& tensor(const Argument& argument) const {
    return *reinterpret_cast<nops_tensor*>(args_ + argument.offset);
  }
  [[nodiscard]] bool is_output(const Argument& argument) const {
    return argument.use[entry_] == Use::kOut || argument.use[entry_] == Use::kOptionalOut;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(nops_status status, const Argument& argument,
                           const Parts&... parts) const;
  [[nodiscard]] char name_of(char symbol) const {
    return symbol == renamed_.first ? renamed_.second : symbol;
  }
  [[nodiscard]] Shape::Axis axis_of(const Argument& argument, int32_t i) const;
  [[nodiscard]] std::string shape_text(const Argument& argument) const;
  [[nodiscard]] bool is_used(const Argument& argument, Purpose purpose) const;
  void check_type(const Argument& argument) const;
  void check_shape(const Argument& argument);
  [[noreturn]] void refuse_shape(const Argument& argument, char symbol = 0) const;
  [[nodiscard]] std::string origin_of(char symbol, const Argument& argument) const;
  void check_strides(const Argument& argument) const;
  void check_data(const Argument& argument, int32_t memory) const;
  void check_overlaps() const;

  std::span<const Argument> table_;
  char* args_;
  int entry_;
  const char* prefix_;
  bool in_place_ = false;
  std::pair<char, char> renamed_;
  std::array<int64_t, 26> extents_{};
};

// Checks shared by the operations, for what a table cannot say.
void check_buffer_size(const char* name, const nops_tensor& buffer, int64_t needed_bytes);
void check_reserved(int64_t value, const char* name = "reserved");
// Each element of an int32 vector in host memory must lie in 0..highest. An absent one passes.
void check_lengths(const char* name, const nops_tensor& lengths, int64_t highest);

}  // namespace nops
