// The threads and the scratch of CTC alignment on the CPU.
#include <array>

#include "src/core/arena.h"
#include "src/core/cpu/threads.h"
#include "src/fsa/align_tape.h"
#include "src/fsa/cpu/plan.h"

namespace nops::cpu {
namespace {

constexpr int64_t kCacheLineBytes = 64;

// Each group of threads aligns one sequence at a time.
struct AlignPlan {
  int32_t groups = 1;
  int32_t group_size = 1;
  align::Tape tape;
};

AlignWorker take_worker(Arena& arena, const FsaParams& p, const AlignPlan& plan) {
  const int64_t positions = p.max_target_len + 1 + kPad;
  return {.group = {},
          .tape = plan.tape,
          .values = arena.take<double>(plan.tape.offset(plan.tape.rows())),
          .rows = arena.take<align::Row>(plan.tape.rows()),
          .block = arena.take<double>(align::kBlockFrames + 1, tile_row_doubles(1)),
          .frames = arena.take<align::Frame>(p.frames),
          .path = arena.take<int32_t>(p.frames),
          .labels = arena.take<int32_t>(positions),
          .distinct = arena.take<int32_t>(positions),
          .skip_costs = arena.take<double>(positions),
          .gap_prices = arena.take<double>(positions),
          .score_rows = arena.take<float>(plan.group_size, 2, round_up(p.labels, kPad))};
}

int64_t scratch_bytes(const FsaParams& p, const AlignPlan& plan) {
  Arena worker(kCacheLineBytes);
  take_worker(worker, p, plan);
  Arena all(kCacheLineBytes);
  all.take<char>(plan.groups, worker.used_bytes());
  return all.buffer_bytes();
}

// Gives up checkpoints first, which costs little, and then threads.
AlignPlan plan_within(const FsaParams& p, int32_t threads, int64_t bytes) {
  constexpr double kWorkPerThread = 1 << 16;  // in positions and labels, times frames
  const double work = static_cast<double>(p.frames * p.sequences) *
                      static_cast<double>(p.max_target_len + p.labels + 128);
  threads = threads_for(work, kWorkPerThread, threads);
  AlignPlan plan = {static_cast<int32_t>(std::clamp<int64_t>(p.sequences, 1, threads)), 1,
                    align::tape_within(p, 0)};
  while (plan.groups > 1 && scratch_bytes(p, plan) > bytes) --plan.groups;
  plan.group_size = threads / plan.groups;
  while (plan.group_size > 1 && scratch_bytes(p, plan) > bytes) --plan.group_size;
  for (int64_t tape_bytes = align::kPreferredTapeBytes; tape_bytes > 0; tape_bytes /= 2) {
    const AlignPlan larger = {plan.groups, plan.group_size, align::tape_within(p, tape_bytes)};
    if (scratch_bytes(p, larger) <= bytes) return larger;
  }
  return plan;
}

}  // namespace

ScratchSizes align_scratch_sizes(const FsaParams& params, int32_t threads) {
  const int64_t minimum = scratch_bytes(params, plan_within(params, 1, 0));
  return {minimum,
          std::max(minimum, scratch_bytes(params, plan_within(params, threads, kMaxBytes)))};
}

void run_align(const FsaParams& params, Buffer scratch, const KernelTable& kernels,
               int32_t threads) {
  const AlignPlan plan = plan_within(params, threads, scratch.bytes);
  std::atomic<int64_t> next = 0;
  std::array<Group::Task, kMaxGroups> tasks;
  run_team(plan.groups * plan.group_size, [&](const Team& team) {
    const Group group(team, plan.groups, tasks.data());
    group.lead([&] {
      Arena arena(kCacheLineBytes, scratch.data);
      AlignWorker worker;
      for (int32_t k = 0; k <= group.index; ++k) worker = take_worker(arena, params, plan);
      worker.group = group;
      for (int64_t b = next++; b < params.sequences; b = next++)
        kernels.ctc_align(params, worker, b);
    });
  });
}

}  // namespace nops::cpu
