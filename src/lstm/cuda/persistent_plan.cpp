#include "src/lstm/cuda/persistent_plan.h"

namespace nops::cuda {
namespace {

// One block per multiprocessor. Null if the tiles or their shared memory do not fit.
std::optional<PersistentPlan> plan_for(const Device& device, const LstmParams& p, int rows,
                                       int tile_cells) {
  const int64_t cell_tiles = ceil_div(p.cells, tile_cells);
  if (cell_tiles > (device.cooperative ? device.multiprocessors : 1)) return std::nullopt;
  PersistentPlan plan;
  plan.rows = rows;
  plan.tile_cells = tile_cells;
  plan.cell_tiles = static_cast<int32_t>(cell_tiles);
  plan.sequence_tiles = static_cast<int32_t>(
      std::min(device.multiprocessors / cell_tiles, ceil_div(p.sequences, rows)));
  plan.quads = static_cast<int32_t>(p.backward ? p.cells : h_pitch(p) / 4);
  plan.column_quads = p.backward ? tile_cells / 4 : tile_cells;
  // With under four quads to a slice, adding up the slices costs more than they save.
  plan.slices = std::min(kMostPersistentThreads / plan.column_quads, (plan.quads + 3) / 4);
  plan.threads = static_cast<int32_t>(
      round_up(std::max(plan.column_quads * plan.slices, rows * tile_cells), kWarp));
  const int64_t float4s = int64_t{plan.quads} * (4 * plan.column_quads + rows) +
                          int64_t{rows} * (plan.slices + 1) * plan.column_quads;
  plan.shared_bytes = float4s * int64_t{sizeof(float4)};
  if (plan.shared_bytes > device.shared_bytes_per_block) return std::nullopt;
  return plan;
}

// Clock cycles for one visit, to rank the plans. The latencies are estimates, not measurements.
int64_t estimated_cycles(const LstmParams& p, const PersistentPlan& plan) {
  constexpr int64_t kGridBarrier = 2500;
  constexpr int64_t kPassLatency = 1200;  // a read from L2, two block barriers and the activations
  // A multiprocessor does 128 FMAs, reads 32 floats of shared memory or 8 from L2 in a cycle.
  const int64_t weights = int64_t{16} * plan.quads * plan.column_quads;
  const int64_t product = std::max(weights * plan.rows / 128, weights * (16 + plan.rows) / 512);
  const int64_t staging = int64_t{plan.rows} * plan.quads / 2;
  const int64_t passes = ceil_div(ceil_div(p.sequences, plan.rows), plan.sequence_tiles);
  return (plan.cell_tiles > 1 ? kGridBarrier : 0) +
         passes * (kPassLatency + staging + product + int64_t{4} * plan.slices);
}

}  // namespace

std::optional<PersistentPlan> plan_persistent(const LstmKernels& kernels) {
  const LstmParams& params = kernels.params;
  if (params.sequences == 0) return std::nullopt;
  std::optional<PersistentPlan> best;
  for (const int rows : kPersistentRows) {
    // A thread finishes at most one cell of a pass.
    for (int cells = 4; cells <= h_pitch(params) && rows * cells <= kMostPersistentThreads;
         cells += 4) {
      const std::optional<PersistentPlan> plan = plan_for(kernels.device, params, rows, cells);
      if (plan && (!best || estimated_cycles(params, *plan) < estimated_cycles(params, *best))) {
        best = plan;
      }
    }
  }
  if (!best) return best;
  const int64_t resident = kernels.resident_persistent_blocks(*best);
  if (resident < int64_t{best->cell_tiles} * best->sequence_tiles) return std::nullopt;
  return best;
}

}  // namespace nops::cuda
