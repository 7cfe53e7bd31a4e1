// The waves and the scratch of CTC alignment on CUDA.
#include "kernels/fsa/cuda/ctc_align.h"
#include "src/core/arena.h"
#include "src/fsa/align_tape.h"
#include "src/fsa/cuda/plan.h"

namespace nops::cuda {
namespace {

constexpr int64_t kAlignment = 256;
// Enough to fill any GPU, and below the limit of a grid's second axis.
constexpr int64_t kMostMembers = 4096;

AlignWave take_wave(Arena& arena, const FsaParams& p, int64_t members, const align::Tape& tape) {
  return {.members = members,
          .tape = tape,
          .sequences = arena.take<AlignSequence>(members),
          .values = arena.take<double>(members, tape.offset(tape.rows())),
          .frames = arena.take<align::Frame>(members, p.frames),
          .path = arena.take<int32_t>(members, p.frames)};
}

int64_t scratch_bytes(const FsaParams& p, int64_t members, const align::Tape& tape) {
  Arena arena(kAlignment);
  take_wave(arena, p, members, tape);
  return arena.buffer_bytes();
}

int64_t most_members(const FsaParams& p) {
  return std::clamp<int64_t>(p.sequences, 1, kMostMembers);
}

}  // namespace

ScratchSizes align_scratch_sizes(const FsaParams& params) {
  return {scratch_bytes(params, 1, align::tape_within(params, 0)),
          scratch_bytes(params, most_members(params),
                        align::tape_within(params, align::kPreferredTapeBytes))};
}

// Gives up checkpoints first, which costs little, and then members.
void run_align(const Device& device, const FsaParams& params, Buffer scratch, cudaStream_t stream,
               Report& report) {
  int64_t members = most_members(params);
  int64_t tape_bytes = align::kPreferredTapeBytes;
  while (scratch_bytes(params, members, align::tape_within(params, tape_bytes)) > scratch.bytes) {
    if (tape_bytes == 0) members = ceil_div(members, 2);
    tape_bytes /= 2;
  }
  Arena arena(kAlignment, scratch.data);
  AlignWave wave = take_wave(arena, params, members, align::tape_within(params, tape_bytes));
  int64_t tiles = 0;
  for (; wave.first_sequence < params.sequences; wave.first_sequence += members) {
    wave.members = std::min(members, params.sequences - wave.first_sequence);
    tiles = align_wave(device, params, wave, stream);
  }
  report.set("ctc_align members=%d tiles=%d stride=%d", members, tiles, wave.tape.stride);
}

}  // namespace nops::cuda
