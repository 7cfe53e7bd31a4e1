// CTC alignment on CUDA. kernels/fsa/align.h has the recurrence.
//
// The forward sweep is one launch for each block of frames, with a thread block for each tile, so
// one long recording fills the GPU and no block waits for another. A thread keeps a few
// neighbouring positions in registers. One thread block for each sequence then finds the way back.
#include "kernels/fsa/cuda/ctc_align.h"

#include "kernels/core/cuda/block.h"

namespace nops::cuda {
namespace {

using align::Goal;
using align::kBlockFrames;
using align::kImpossible;
using align::Row;

constexpr int kThreads = 256;
constexpr int kOwn = 4;  // positions of a thread
// A block's back-pointers, a byte for each position of the cone: bit 0 for the blank, then the
// label.
constexpr int kMovesPerFrame = kBlockFrames + kOwn;
// Shared memory: each thread's highest label, for two frames in turn; then the back-pointers.
constexpr int64_t kExchangeBytes = int64_t{2} * kThreads * sizeof(double);

// One member of the wave.
struct Member {
  __device__ Member(const FsaParams& params, const AlignWave& wave, int64_t member)
      : b(wave.first_sequence + member),
        own(wave.sequences[member]),
        values(wave.values + member * wave.tape.offset(wave.tape.rows())),
        frames(wave.frames + member * params.frames),
        path(wave.path + member * params.frames) {}

  [[nodiscard]] __device__ int64_t frames_after(int64_t blocks) const {
    return min(blocks * kBlockFrames, int64_t{own.length});
  }
  [[nodiscard]] __device__ Goal end() const { return {own.length, own.target_len}; }
  // The tape's row `index`, after so many blocks on the way to a goal.
  [[nodiscard]] __device__ Row row(const align::Tape& tape, int64_t index, int64_t blocks,
                                   Goal goal) const {
    const int64_t t = frames_after(blocks);
    return tape.row(values, index, goal.lowest(t), min(t, goal.position) + 1);
  }

  int64_t b;
  AlignSequence own;
  double* values;
  align::Frame* frames;
  int32_t* path;
};

__global__ void __launch_bounds__(kThreads)
    open_kernel(const FsaParams params, const AlignWave wave) {
  const int64_t b = wave.first_sequence + blockIdx.x;
  const int64_t length = params.lengths.present ? params.lengths[b] : params.frames;
  const int64_t count = params.target_lens.present ? params.target_lens[b] : params.max_target_len;
  const bool fits =
      length >= 0 && length <= params.frames && count >= 0 && count <= params.max_target_len;
  bool bad = !fits;
  bool has_gaps = false;
  for (int64_t i = thread_index(); fits && i <= count; i += thread_count()) {
    has_gaps |= align::gap_price(params, b, i) < kImpossible;
    if (i == count) continue;
    const int32_t label = params.targets(b, i);
    bad |= label < 0 || label >= params.labels || label == params.blank;
  }
  bad = __syncthreads_or(bad) != 0;
  has_gaps = __syncthreads_or(has_gaps) != 0;
  if (thread_index() != 0) return;
  wave.sequences[blockIdx.x] = {bad ? kBadIndex : kOk, bad ? 0 : static_cast<int32_t>(length),
                                bad ? 0 : static_cast<int32_t>(count), has_gaps ? 1 : 0};
  const Member member(params, wave, blockIdx.x);
  const Row first = wave.tape.row(member.values, wave.tape.forward_row(0), 0, 1);
  first.blanks[0] = 0;
  first.labels[0] = kImpossible;
}

// A warp for each frame.
__global__ void __launch_bounds__(kThreads)
    frames_kernel(const FsaParams params, const AlignWave wave) {
  AlignSequence& own = wave.sequences[blockIdx.y];
  const int64_t b = wave.first_sequence + blockIdx.y;
  const float sign = align::sign_of(params.kind);
  const int64_t count = own.has_gaps != 0 ? params.labels : own.target_len + 1;
  const int64_t step = int64_t{gridDim.x} * warp_count();
  for (int64_t t = int64_t{blockIdx.x} * warp_count() + warp_index(); t < own.length; t += step) {
    const AnyRow row = params.scores.row(t, b);
    float largest = 0;
    double sum = 1;
    if (params.kind == ScoreKind::kLogits) {
      largest = -INFINITY;
      for (int64_t d = lane_index(); d < params.labels; d += kWarp)
        largest = fmaxf(largest, row[d]);
      largest = warp_reduce(largest, Larger{});
      if (largest == -INFINITY) largest = 0;
      sum = 0;
      for (int64_t d = lane_index(); d < params.labels; d += kWarp) sum += expf(row[d] - largest);
      sum = warp_reduce(sum, Plus{});
    }
    float gain = -INFINITY;
    bool not_finite = !(sum >= 0);
    for (int64_t i = lane_index(); i < count; i += kWarp) {
      const int64_t label = own.has_gaps != 0    ? i
                            : i < own.target_len ? params.targets(b, i)
                                                 : params.blank;
      const float cost = sign * row[label];
      not_finite |= !(cost + largest >= -kLargestCost);
      gain = fmaxf(gain, -cost);
    }
    const float cheapest = -warp_reduce(gain, Larger{});
    if (not_finite) atomicMax(&own.status, kNotFinite);
    if (lane_index() != 0) continue;
    if (align::in_range(cheapest, -largest) == INFINITY) atomicMax(&own.status, kNoPath);
    wave.frames[blockIdx.y * params.frames + t] = {
        -largest, static_cast<float>(log(sum)), cheapest,
        align::in_range(sign * row[params.blank], -largest)};
  }
}

// The whole thread block takes the positions from `origin` on through a block of frames. The first
// kBlockFrames of them only serve the others, which go to `to`. Or it records their back-pointers.
template <bool Records>
__device__ __forceinline__ void run_tile(const FsaParams& params, const Member& member,
                                         int64_t block, int64_t origin, const Row& from,
                                         const Row& to, uint8_t* moves) {
  auto* exchange = reinterpret_cast<double*>(shared_memory());
  const int64_t first = origin + int64_t{kOwn} * thread_index();
  const float sign = align::sign_of(params.kind);
  double blanks[kOwn], labels[kOwn], gap_prices[kOwn];
  int32_t label_of[kOwn];
  bool skips[kOwn];
  for (int k = 0; k < kOwn; ++k) {
    const int64_t i = first + k;
    const bool has_label = i >= 0 && i < member.own.target_len;
    const bool has_blank = i >= 0 && i <= member.own.target_len;
    blanks[k] = from.blank(i);
    labels[k] = from.label(i);
    gap_prices[k] = has_blank ? align::gap_price(params, member.b, i) : kImpossible;
    label_of[k] = has_label ? params.targets(member.b, i) : params.blank;
    skips[k] = has_label && i > 0 && label_of[k] != params.targets(member.b, i - 1);
  }

  const auto count = static_cast<int>(member.frames_after(block + 1) - block * kBlockFrames);
  NOPS_KEEP_LOOP
  for (int step = 0; step < count; ++step) {
    const int64_t t = block * kBlockFrames + step;
    const align::Frame frame = member.frames[t];
    const AnyRow row = params.scores.row(t, member.b);
    float raw_costs[kOwn];
    for (int k = 0; k < kOwn; ++k)
      raw_costs[k] = align::in_range(sign * row[label_of[k]], frame.level);
    double* highest = exchange + step % 2 * kThreads;
    highest[thread_index()] = labels[kOwn - 1];
    __syncthreads();
    double below = thread_index() > 0 ? highest[thread_index() - 1] : kImpossible;
    const double blank_cost = double{frame.blank} - frame.shift;
    for (int k = 0; k < kOwn; ++k) {
      const double blank = blanks[k];
      const double label = labels[k];
      const double skipping = skips[k] ? below : kImpossible;
      if (Records && kOwn * thread_index() < kMovesPerFrame) {
        moves[step * kMovesPerFrame + kOwn * thread_index() + k] =
            static_cast<uint8_t>(align::move_into_blank(blank, below) +
                                 2 * align::move_into_label(label, blank, skipping));
      }
      blanks[k] = fmin(blank, below) + fmin(blank_cost, gap_prices[k]);
      labels[k] = fmin(fmin(label, blank), skipping) + (double{raw_costs[k]} - frame.shift);
      below = label;
    }
  }
  for (int k = 0; k < kOwn && !Records; ++k) {
    if (first + k < origin + kBlockFrames || first + k >= to.end) continue;
    to.blanks[first + k - to.origin] = blanks[k];
    to.labels[first + k - to.origin] = labels[k];
  }
  __syncthreads();
}

// Computes the tiles first_tile, first_tile + tile_step, ... of `to`.
__device__ __forceinline__ void advance(const FsaParams& params, const Member& member,
                                        int64_t block, const Row& from, const Row& to,
                                        int64_t first_tile, int64_t tile_step) {
  const int64_t size = int64_t{kOwn} * thread_count() - kBlockFrames;
  for (int64_t i = to.begin + first_tile * size; i < to.end; i += tile_step * size) {
    run_tile<false>(params, member, block, i - kBlockFrames, from, to, nullptr);
  }
}

__global__ void __launch_bounds__(kThreads)
    sweep_kernel(const FsaParams params, const AlignWave wave, int64_t block) {
  const Member member(params, wave, blockIdx.y);
  if (member.own.status != kOk || block * kBlockFrames >= member.own.length) return;
  const align::Tape& tape = wave.tape;
  advance(params, member, block, member.row(tape, tape.forward_row(block), block, member.end()),
          member.row(tape, tape.forward_row(block + 1), block + 1, member.end()), blockIdx.x,
          gridDim.x);
}

// One block for each multiprocessor is enough, which leaves it the registers that it needs.
__global__ void __launch_bounds__(kThreads, 1)
    trace_kernel(const FsaParams params, const AlignWave wave) {
  const Member member(params, wave, blockIdx.x);
  if (member.own.status != kOk) return;
  const align::Tape& tape = wave.tape;
  const int64_t blocks = ceil_div(member.own.length, kBlockFrames);
  const Row last = member.row(tape, tape.forward_row(blocks), blocks, member.end());
  int64_t state = last.last_state(member.own.target_len);
  if (last.value(state) == kImpossible) {
    __syncthreads();  // all have read the status
    if (thread_index() == 0) wave.sequences[blockIdx.x].status = kNoPath;
    return;
  }

  auto* moves = reinterpret_cast<uint8_t*>(shared_memory() + kExchangeBytes);
  for (int64_t end = blocks; end > 0;) {
    const int64_t first = (end - 1) / tape.stride * tape.stride;
    const Goal goal = {member.frames_after(end), state / 2};
    const auto row_before = [&](int64_t block) {
      return member.row(tape, tape.cone_row(block), block, block == first ? member.end() : goal);
    };
    for (int64_t block = first; block + 1 < end; ++block) {
      advance(params, member, block, row_before(block), row_before(block + 1), 0, 1);
    }
    for (; end > first; --end) {
      const int64_t origin = state / 2 - kBlockFrames;
      const int64_t first_frame = (end - 1) * kBlockFrames;
      run_tile<true>(params, member, end - 1, origin, row_before(end - 1), {}, moves);
      // Every thread follows the pointers, and so knows the state.
      for (int64_t t = member.frames_after(end) - 1; t >= first_frame; --t) {
        if (thread_index() == 0) member.path[t] = static_cast<int32_t>(state);
        const int both = moves[(t - first_frame) * kMovesPerFrame + state / 2 - origin];
        state -= state % 2 == 0 ? both % 2 : both / 2;
      }
      __syncthreads();
    }
  }
}

// Its block has a fixed size, which sets the order of the cost's sum.
__global__ void __launch_bounds__(kThreads)
    results_kernel(const FsaParams params, const AlignWave wave) {
  const Member member(params, wave, blockIdx.x);
  const bool found = member.own.status == kOk;
  for (int64_t i = (found ? member.own.target_len : 0) + thread_index();
       i < params.max_target_len && params.span_starts.present; i += kThreads) {
    params.span_starts(member.b, i) = params.span_ends(member.b, i) = -1;
  }
  double cost = 0;
  for (int64_t t = thread_index(); t < params.frames; t += kThreads) {
    cost += align::write_frame(params, member.b, t, found ? member.own.length : 0, member.path,
                               member.frames);
  }
  cost = block_reduce(cost, Plus{}, shared_memory());
  if (thread_index() == 0) align::write_result(params, member.b, member.own.status, cost);
}

unsigned threads_for(int64_t positions) {
  return block_for(ceil_div(positions + kBlockFrames, kOwn), kThreads);
}

}  // namespace

int64_t align_wave(const Device& device, const FsaParams& params, const AlignWave& wave,
                   cudaStream_t stream) {
  const auto members = static_cast<unsigned>(wave.members);
  launch(open_kernel, members, block_for(wave.tape.width, kThreads), 0, stream, params, wave);
  launch(frames_kernel, dim3(strided_grid(device, params.frames, kThreads / kWarp), members),
         kThreads, 0, stream, params, wave);
  const unsigned threads = threads_for(wave.tape.width);
  const unsigned tiles =
      strided_grid(device, wave.tape.width, int64_t{kOwn} * threads - kBlockFrames);
  for (int64_t block = 0; block * kBlockFrames < params.frames; ++block) {
    launch(sweep_kernel, dim3(tiles, members), threads, kExchangeBytes, stream, params, wave,
           block);
  }
  launch(trace_kernel, members, threads_for(wave.tape.cone_width - kBlockFrames),
         kExchangeBytes + kBlockFrames * kMovesPerFrame, stream, params, wave);
  launch(results_kernel, members, kThreads, kBlockCellBytes, stream, params, wave);
  return tiles;
}

}  // namespace nops::cuda
