#include "src/lstm/cpu/packed.h"

#include <cstring>

#include "src/lstm/cpu/narrow.h"

namespace nops::cpu {
namespace {

constexpr uint64_t kPackedMagic = 0x344b435053504f4e;  // "NOPSPCK4"

struct Header {
  uint64_t magic;
  int64_t lanes;
  int64_t candidate_block;
  int64_t cells;
  int64_t input_width;
  int64_t output_width;
  int32_t has_w_in;
  int32_t has_w_proj;
  int32_t has_bias;
  Precision precision;
};
static_assert(sizeof(Header) == 64, "the panels start at a cache line");

// Offsets do not depend on the buffer's address, so that it can be copied.
LstmPanels lay_out(Arena& arena, const Header& header) {
  arena.take<Header>(1);
  return take_panels(arena, {header.cells, header.input_width, header.output_width,
                             header.has_w_in != 0, header.has_w_proj != 0, header.precision});
}

int64_t bytes_for(const Header& header) {
  Arena arena(16);
  lay_out(arena, header);
  return arena.buffer_bytes();
}

Header header_for(const LstmWeights& weights, Precision precision, int64_t lanes) {
  return {kPackedMagic,
          lanes,
          weights.gates.g,
          weights.cells,
          weights.input_width,
          weights.output_width,
          weights.w_in.present ? 1 : 0,
          weights.w_proj.present ? 1 : 0,
          weights.b.present ? 1 : 0,
          precision};
}

}  // namespace

LstmPanels take_panels(Arena& arena, const PanelShape& shape) {
  const int64_t columns = 4 * round_up(shape.cells, kMaxLanes);
  const auto take = [&](int64_t depth, int64_t width, Precision precision) {
    return arena.take<float>(stored_depth(depth, precision), width);
  };
  LstmPanels panels = {.precision = shape.precision};
  if (shape.has_gate_panels) panels.w = take(shape.output_width, columns, shape.precision);
  if (shape.has_w_in) {
    panels.w_in_precision = w_in_precision(shape.precision, shape.input_width, shape.output_width);
    if (shape.has_gate_panels) {
      panels.w_in = take(shape.input_width, columns, panels.w_in_precision);
    }
    panels.b = arena.take<float>(columns);
  }
  if (shape.has_w_proj) {
    const int64_t grain = (shape.precision == Precision::kFloat32 ? 1 : 4) * kMaxLanes;
    panels.w_proj = take(shape.cells, round_up(shape.output_width, grain), shape.precision);
  }
  return panels;
}

int64_t packed_bytes(const LstmWeights& weights, Precision precision) {
  return bytes_for(header_for(weights, precision, 0));
}

void pack(const KernelTable& kernels, const LstmWeights& weights, Precision precision,
          Buffer packed) {
  check_range(weights, precision);
  const Header header = header_for(weights, precision, kernels.lanes);
  // Vectors narrower than the widest leave some padding unwritten.
  std::memset(packed.data, 0, bytes_for(header));
  std::memcpy(packed.data, &header, sizeof(header));
  Arena arena(16, packed.data);
  const LstmPanels panels = lay_out(arena, header);
  if (precision != Precision::kFloat32) return pack_narrow(weights, panels, kernels);
  kernels.lstm_pack(weights, panels, {0, ceil_div(weights.cells, kernels.lanes)},
                    {0, ceil_div(weights.output_width, kernels.lanes)});
}

LstmPanels packed_panels(const KernelTable& kernels, const LstmParams& params) {
  const auto* header = static_cast<const Header*>(params.packed.data);
  if (params.packed.bytes < static_cast<int64_t>(sizeof(Header)) || header->magic != kPackedMagic) {
    fail(NOPS_ERROR_BUFFER, "packed was not written by this version's nops_lstm_pack");
  }
  if (header->lanes != kernels.lanes) {
    fail(NOPS_ERROR_BUFFER, "packed was made for another SIMD path; pack with this context");
  }
  if (params.training && header->precision != Precision::kFloat32) {
    fail(NOPS_ERROR_VALUE, "packed holds ",
         header->precision == Precision::kInt8 ? "int8" : "float16",
         " weights, which serve inference only, but training is set; set it to false");
  }
  if (header->candidate_block != params.gates.g) {
    fail(NOPS_ERROR_VALUE, "packed was made for the other gate_order");
  }
  if (header->cells != params.cells) {
    const bool is_guess = !params.z.present && !params.c0.present && !params.c_final.present;
    fail(
        NOPS_ERROR_SHAPE, "packed has H = ", header->cells, ", but the call has H = ", params.cells,
        is_guess && header->has_w_proj != 0 ? "; with w_proj it needs c0 or c_final, to take H from"
                                            : "");
  }
  if (header->output_width != params.output_width) {
    fail(NOPS_ERROR_SHAPE, "packed has ", header->has_w_proj != 0 ? "P" : "H", " = ",
         header->output_width, ", but y has a width of ", params.output_width);
  }
  if (params.has_x && header->has_w_in == 0) {
    fail(NOPS_ERROR_VALUE, "packed was made without w_in, but x needs it");
  }
  if (params.has_x && header->input_width != params.input_width) {
    fail(NOPS_ERROR_SHAPE, "packed has I = ", header->input_width,
         ", but x has I = ", params.input_width);
  }
  if (params.packed.bytes < bytes_for(*header)) {
    fail(NOPS_ERROR_BUFFER, "packed is too small: it has ", params.packed.bytes, " of ",
         bytes_for(*header), " bytes");
  }
  Arena arena(16, params.packed.data);
  return lay_out(arena, *header);
}

bool packed_has_bias(Buffer packed) {
  return static_cast<const Header*>(packed.data)->has_bias != 0;
}

}  // namespace nops::cpu
