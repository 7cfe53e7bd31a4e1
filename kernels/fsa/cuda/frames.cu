// What comes before the sweeps: each sequence's length and first vectors, and one pass over all
// frames, a block to a row of D, that normalises logits and writes every element of the (T, B, D)
// outputs. Posteriors are added later, at the labels that the automaton uses.
#include "kernels/fsa/cuda/weights.h"

namespace nops::cuda {
namespace {

constexpr int kOpenThreads = 256;
constexpr int kRowThreads = 512;

// A whole block calls it. Gives -1 for a mask that is not ones, then zeros.
__device__ int64_t length_of(const FsaParams& params, int64_t sequence) {
  const AnyFrames& mask = params.leading_ones;
  if (!mask.present) return params.lengths.present ? params.lengths[sequence] : params.frames;
  int ones = 0;
  bool bad = false;
  for (int64_t t = thread_index(); t < params.frames; t += thread_count()) {
    const float value = mask(t, sequence);
    if (value == 0) continue;
    ++ones;
    bad |= value != 1 || (t > 0 && mask(t - 1, sequence) == 0);
  }
  ones = block_reduce(ones, Plus{}, shared_memory());
  return __syncthreads_or(bad) != 0 ? -1 : ones;
}

template <class Weight>
__global__ void __launch_bounds__(kOpenThreads)
    open_kernel(const FsaParams params, const Workspace<Weight> work) {
  const auto member = static_cast<int>(blockIdx.x);
  const Graph& graph = *work.graph[member];
  const int64_t length = length_of(params, work.first_sequence + member);
  for (int state = thread_index(); state < graph.states; state += thread_count()) {
    work.checkpoint(member, 0)[state] =
        state == graph.start ? certain<Weight>() : impossible<Weight>();
    if (work.directions == 2) work.latest_beta(member)[state] = work.finals[member][state];
  }
  if (thread_index() != 0) return;
  const bool bad = graph.status == kBadIndex || length < 0 || length > params.frames;
  *work.sequence[member] = {
      bad ? 0 : static_cast<int32_t>(length), bad ? kBadIndex : graph.status, 0, 0, {}, 0};
}

// The parts of a Workspace that do not depend on the weight's type.
struct Members {
  int64_t first_sequence;
  Each<Graph> graph;
  Each<int32_t> labels;
  Each<Sequence> sequence;
  Each<Softmax> softmax;
};

// Adds the frame's offset to its sequence, and returns `scale` times its softmax. That is zero
// where the logits are not usable, and the sequence's status will then not be kOk.
__device__ __forceinline__ Softmax normalise_frame(AnyRow logits, int64_t labels, float shift,
                                                   Sequence& sequence, float scale) {
  float largest = -INFINITY;
  NOPS_UNROLL_4
  for (int64_t d = thread_index(); d < labels; d += thread_count()) {
    largest = fmaxf(largest, logits[d]);
  }
  largest = shift_for(block_reduce(largest, Larger{}, shared_memory()));
  // NaN and +inf both make the sum NaN.
  double sum = 0;
  NOPS_UNROLL_4
  for (int64_t d = thread_index(); d < labels; d += thread_count()) {
    sum += expf(logits[d] - largest);
  }
  sum = block_reduce(sum, Plus{}, shared_memory());

  const bool usable = sum > 0;
  // The cost of the cheapest label that the automaton uses.
  const double offset = usable ? fmax(shifted_cost(shift, largest) + log(sum), 0.0) : 0.0;
  if (thread_index() == 0 && offset > kLargestCost) {
    atomicMax(&sequence.status, kNoPath);
  } else if (thread_index() == 0) {
    const double whole = floor(offset);
    atomicAdd(&sequence.offset_whole, static_cast<unsigned long long>(whole));
    atomicAdd(&sequence.offset_fraction,
              static_cast<unsigned long long>(rint((offset - whole) * kOffsetUnitsPerWhole)));
  }
  if (thread_index() == 0 && !(sum >= 0)) atomicMax(&sequence.status, kNotFinite);
  return {largest, usable ? scale / static_cast<float>(sum) : 0.0F};
}

__global__ void __launch_bounds__(kRowThreads)
    frames_kernel(const FsaParams params, const Members members) {
  const auto member = static_cast<int>(blockIdx.y);
  const int64_t b = members.first_sequence + member;
  Sequence& sequence = *members.sequence[member];
  const int32_t length = sequence.length;
  for (int64_t t = blockIdx.x; t < params.frames; t += gridDim.x) {
    if (params.kind == ScoreKind::kLogits && t < length) {
      const AnyRow logits = params.scores.row(t, b);
      const float shift = shift_of_frame(logits, members.labels[member],
                                         members.graph[member]->slots, shared_memory());
      const Softmax softmax = normalise_frame(logits, params.labels, shift, sequence,
                                              params.d_loss.present ? params.d_loss[b] : 1.0F);
      if (params.d_scores.present) {
        const AnyRow gradient = params.d_scores.row(t, b);
        NOPS_UNROLL_4
        for (int64_t d = thread_index(); d < params.labels; d += thread_count())
          gradient.set(d, scaled_softmax(softmax, logits[d]));
        if (params.d_scores.is_narrow() && thread_index() == 0)
          members.softmax[member][t] = softmax;
      }
    } else {
      fill_row(params.d_scores, t, b, params.labels, 0.0F);
    }
    fill_row(params.posteriors, t, b, params.labels, 0.0F);
    if (params.fwdbwd.present) {
      const bool refused = sequence.status == kBadIndex && is_marked_real(params, t, b);
      fill_row(params.fwdbwd, t, b, params.labels, refused ? NAN : INFINITY);
    }
  }
}

}  // namespace

template <class Weight>
void open_sequences(const FsaCall& call, const Workspace<Weight>& work) {
  const FsaParams& params = call.params;
  const int64_t mask_frames = params.leading_ones.present ? params.frames : 0;
  launch(open_kernel<Weight>, static_cast<unsigned>(work.members),
         block_for(std::max(work.extents.states, mask_frames), kOpenThreads), kBlockCellBytes,
         call.stream, params, work);

  if (params.kind != ScoreKind::kLogits && !has_frame_outputs(params)) return;
  // The block's size sets the order of the softmax's sum, so it follows from D alone.
  launch(frames_kernel, call.grid(params.frames, work.members),
         block_for(params.labels / 8, kRowThreads), kBlockCellBytes, call.stream, params,
         {work.first_sequence, work.graph, work.labels, work.sequence, work.softmax});
}
template void open_sequences(const FsaCall&, const Workspace<Wide>&);
template void open_sequences(const FsaCall&, const Workspace<double>&);

}  // namespace nops::cuda
