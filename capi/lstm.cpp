// The exported LSTM functions.
#include "src/lstm/operations.h"

#include <cstddef>

#include "capi/boundary.h"

namespace {

using nops::capi::guarded;
using nops::capi::own_copy;
using nops::capi::required;

const char* name_of(const nops_lstm_args* args, bool backward) {
  const bool has_variant = args != nullptr && args->struct_size > offsetof(nops_lstm_args, variant);
  switch (has_variant ? args->variant : NOPS_LSTM2) {
    case NOPS_LSTM_GENERIC:
      return backward ? "lstm_generic_backward" : "lstm_generic_forward";
    case NOPS_LSTM_LOWMEM:
      return backward ? "lstm_lowmem_backward" : "lstm_lowmem_forward";
    default:
      return backward ? "lstm2_backward" : "lstm2_forward";
  }
}

// The library's own copies of a call and of its other direction.
class Directions {
 public:
  explicit Directions(const nops_lstm_args* args) : copies_{own_copy(args)} {
    if (copies_[0].other_direction == nullptr) return;
    copies_[count_++] = own_copy(copies_[0].other_direction, "other_direction");
    if (copies_[1].other_direction != nullptr) {
      nops::fail(NOPS_ERROR_VALUE, "other_direction has an other_direction of its own");
    }
    copies_[1].scratch = {};
  }
  std::span<nops_lstm_args> all() { return {copies_, count_}; }

 private:
  nops_lstm_args copies_[nops::kMostDirections];
  size_t count_ = 1;
};

nops_status query(const nops_context* context, const nops_lstm_args* args, nops_sizes* sizes,
                  bool backward) {
  return guarded(name_of(args, backward), [&] {
    Directions copies(args);
    required(sizes, "sizes") = nops::lstm_sizes(context, copies.all(), backward);
  });
}

nops_status run(nops_context* context, const nops_lstm_args* args, bool backward) {
  return guarded(name_of(args, backward), [&] {
    Directions copies(args);
    nops::lstm_run(required(context, "context"), copies.all(), backward);
  });
}

}  // namespace

nops_status nops_lstm_forward_sizes(const nops_context* context, const nops_lstm_args* args,
                                    nops_sizes* sizes) {
  return query(context, args, sizes, false);
}

nops_status nops_lstm_forward(nops_context* context, const nops_lstm_args* args) {
  return run(context, args, false);
}

nops_status nops_lstm_backward_sizes(const nops_context* context, const nops_lstm_args* args,
                                     nops_sizes* sizes) {
  return query(context, args, sizes, true);
}

nops_status nops_lstm_backward(nops_context* context, const nops_lstm_args* args) {
  return run(context, args, true);
}

nops_status nops_lstm_pack_sizes(const nops_context* context, const nops_lstm_pack_args* args,
                                 nops_sizes* sizes) {
  return guarded("lstm_pack", [&] {
    nops_lstm_pack_args copy = own_copy(args);
    required(sizes, "sizes") = nops::lstm_pack_sizes(context, copy);
  });
}

nops_status nops_lstm_pack(nops_context* context, const nops_lstm_pack_args* args) {
  return guarded("lstm_pack", [&] {
    nops_lstm_pack_args copy = own_copy(args);
    nops::lstm_pack(required(context, "context"), copy);
  });
}

nops_status nops_lstm_unpack_sizes(const nops_context* context, const nops_lstm_pack_args* args,
                                   nops_sizes* sizes) {
  return guarded("lstm_unpack", [&] {
    nops_lstm_pack_args copy = own_copy(args);
    required(sizes, "sizes") = nops::lstm_unpack_sizes(context, copy);
  });
}

nops_status nops_lstm_unpack(nops_context* context, const nops_lstm_pack_args* args) {
  return guarded("lstm_unpack", [&] {
    nops_lstm_pack_args copy = own_copy(args);
    nops::lstm_unpack(required(context, "context"), copy);
  });
}
