// Moves a matrix into and out of the strips of kernels/core/cpu/packed_matrix.h.
#pragma once

#include "kernels/lstm/cpu/work.h"

namespace nops::cpu {

// Whole vectors of the widest SIMD path.
inline int64_t strips_for(int64_t cells) { return round_up(cells, 2 * kStripCells) / kStripCells; }

// Refuses weights that the precision cannot hold. NaNs pass, and reach the outputs.
void check_range(const char* name, const BlockMatrix<const float>& matrix, Precision precision);

// `to` must be zeroed.
void pack_matrix(const BlockMatrix<const float>& from, const PackedMatrix& to);
void unpack_matrix(const PackedMatrix& from, const BlockMatrix<float>& to);

}  // namespace nops::cpu
