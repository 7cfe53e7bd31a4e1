// The LSTM's entry points: validation, then the backend. `args` is the library's own copy.
#pragma once

#include <span>

#include "kernels/lstm/params.h"
#include "nativeops/nativeops.h"

namespace nops {

nops_sizes lstm_sizes(const nops_context* context, std::span<nops_lstm_args> directions,
                      bool backward);
void lstm_run(nops_context& context, std::span<nops_lstm_args> directions, bool backward);

nops_sizes lstm_pack_sizes(const nops_context* context, nops_lstm_pack_args& args);
void lstm_pack(nops_context& context, nops_lstm_pack_args& args);
nops_sizes lstm_unpack_sizes(const nops_context* context, nops_lstm_pack_args& args);
void lstm_unpack(nops_context& context, nops_lstm_pack_args& args);

}  // namespace nops
