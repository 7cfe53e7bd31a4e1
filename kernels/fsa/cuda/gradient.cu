// From the recorded alpha and beta of a segment, for all of its frames in parallel. With
//
//   through[t][edge] = w alpha[t][source] beta[t+1][target]
//   factor[t][slot]  = p[t][slot] / (sum over the states of alpha[t+1] beta[t+1])
//
// a slot's posterior is its factor times the sum of `through` over its edges, and an edge's count
// is the sum over t of factor times `through`. The divisor is the total on every frame, but for the
// sweeps' rounding errors, which dividing by it takes out again.
#include "kernels/fsa/cuda/row_sums.h"
#include "kernels/fsa/format.h"

namespace nops::cuda {
namespace {

constexpr int kPosteriorThreads = 512;
constexpr int kEdgeThreads = 128;
// A frame's shares of the total are summed in fixed point, so that the block's size has no say.
constexpr float kUnitsPerTotal = 281474976710656.0F;  // 2^48

__device__ __forceinline__ float scale_of(const FsaParams& params, int64_t sequence) {
  return params.d_loss.present ? params.d_loss[sequence] : 1.0F;
}

// A whole block calls it.
__device__ __forceinline__ Wide inverse_total(const Wide* alpha, const Wide* beta, int states,
                                              Wide total) {
  // Beyond 2^24 the exponents are rounded, and alpha times beta drifts away from the total.
  if (fabsf(total.exponent) > 0x1p23F) {
    total = impossible<Wide>();
    for (int state = thread_index(); state < states; state += thread_count()) {
      total.exponent = fmaxf(total.exponent, alpha[state].exponent + beta[state].exponent);
    }
    total.exponent = block_reduce(total.exponent, Larger{}, shared_memory());
  }
  const Wide inverse{1.0F / total.mantissa, -total.exponent};
  unsigned long long units = 0;
  NOPS_UNROLL_4
  for (int state = thread_index(); state < states; state += thread_count()) {
    const float share = probability_of(times(times(alpha[state], beta[state]), inverse));
    units += static_cast<unsigned long long>(share * kUnitsPerTotal);
  }
  units = block_reduce(units, Plus{}, shared_memory());
  if (units == 0) return inverse;
  return {inverse.mantissa * (kUnitsPerTotal / static_cast<float>(units)), inverse.exponent};
}

__device__ __forceinline__ void write_posterior(const FsaParams& params, int64_t t, int64_t b,
                                                int32_t label, Wide posterior,
                                                const Softmax* softmaxes) {
  if (params.fwdbwd.present) {
    params.fwdbwd.row(t, b).as<float>()[label] =
        fmaxf(static_cast<float>(cost_of(posterior)), 0.0F);
  }
  const float probability = fminf(probability_of(posterior), 1.0F);
  if (params.posteriors.present) params.posteriors.row(t, b).as<float>()[label] = probability;
  if (params.d_scores.present) {
    const float scale =
        params.kind == ScoreKind::kCost ? scale_of(params, b) : -scale_of(params, b);
    const AnyRow gradient = params.d_scores.row(t, b);
    // A 16-bit gradient is rounded only once, so its softmax is worked out again.
    const bool is_rounded = params.kind == ScoreKind::kLogits && params.d_scores.is_narrow();
    const float softmax =
        is_rounded ? scaled_softmax(softmaxes[t], params.scores.row(t, b)[label]) : gradient[label];
    gradient.set(label, fmaf(scale, probability, softmax));
  }
}

// The real frames of a sequence that has no posteriors.
__device__ __forceinline__ void write_failed_frame(const FsaParams& params, int64_t t, int64_t b,
                                                   int32_t status) {
  const bool poisons = status == kNotFinite;
  fill_row(params.d_scores, t, b, params.labels, poisons && scale_of(params, b) != 0 ? NAN : 0.0F);
  if (!poisons) return;
  fill_row(params.posteriors, t, b, params.labels, NAN);
  fill_row(params.fwdbwd, t, b, params.labels, NAN);
}

// A block takes one frame at a time. With `stages`, it gathers alpha and beta from shared memory.
__global__ void __launch_bounds__(kPosteriorThreads, 2)
    posteriors_kernel(const FsaParams params, const Workspace<Wide> work, const int64_t segment,
                      const bool stages) {
  const auto member = static_cast<int>(blockIdx.y);
  const int64_t b = work.first_sequence + member;
  const Sequence& sequence = *work.sequence[member];
  const Graph& graph = *work.graph[member];
  const int32_t* labels = work.labels[member];
  const int states = graph.states;

  for (int64_t i = blockIdx.x; i < work.frames_in(segment, sequence.length); i += gridDim.x) {
    const int64_t t = segment * work.segment_frames + i;
    if (sequence.status != kOk) {
      write_failed_frame(params, t, b, sequence.status);
      continue;
    }
    const Wide* alpha = work.record(member, kByTarget, graph.by_state ? i + 1 : i);
    const Wide* beta = work.record(member, kBySource, i + 1);
    const Wide inverse =
        inverse_total(work.record(member, kByTarget, i + 1), beta, states, sequence.total);
    const AnyRow scores = params.scores.row(t, b);
    float shift = 0;
    if (params.kind == ScoreKind::kLogits) {
      shift = shift_of_frame(scores, labels, graph.slots, shared_memory());
    }
    if (stages && !graph.by_state) {  // by state, each value is read once
      auto* staged = reinterpret_cast<Wide*>(shared_memory() + kBlockCellBytes);
      __syncthreads();
      for (int state = thread_index(); state < states; state += thread_count()) {
        const Wide before = alpha[state];
        const Wide after = beta[state];
        staged[state] = before;
        staged[states + state] = after;
      }
      __syncthreads();
      alpha = staged;
      beta = staged + states;
    }

    sum_rows(work.entries_of(member, kBySlot), work.lanes_of(member, kBySlot), graph.lanes[kBySlot],
             Factors<Wide>{alpha, beta}, [&](int /*sequence*/, int slot, const Sum<Wide>& sum) {
               const int32_t label = labels[slot];
               const double cost = shifted_cost(log_score(params.kind, scores, label), shift);
               const Wide factor = times(weight_of<Wide>(cost), inverse);
               if (params.d_weights.present) {
                 work.slot_factors[member][i * work.extents.slots + slot] = factor;
               }
               if (label < 0) return;
               write_posterior(params, t, b, label,
                               times(sum.weight(), graph.by_state ? inverse : factor),
                               work.softmax[member]);
             });
  }
}

__device__ __forceinline__ int64_t first_item() {
  return int64_t{blockIdx.x} * thread_count() + thread_index();
}
__device__ __forceinline__ int64_t item_stride() { return int64_t{gridDim.x} * thread_count(); }

// A thread for each edge. It takes the frames last to first, as the segments come.
__global__ void __launch_bounds__(kEdgeThreads, 8)
    counts_kernel(const FsaParams params, const Workspace<Wide> work, const int64_t segment) {
  const auto member = static_cast<int>(blockIdx.y);
  const Sequence& sequence = *work.sequence[member];
  if (sequence.status != kOk) return;
  const FsaView fsa(params.fsa.data, params.shares_automaton() ? 0 : work.first_sequence + member);
  const int frames = work.frames_in(segment, sequence.length);

  for (int64_t e = first_item(); e < fsa.edges; e += item_stride()) {
    const Entry<Wide> entry = work.entries_of(member, kByTarget)[e];
    const int target = row_holding(fsa.arrival_begin, fsa.states, static_cast<int>(e));
    const Wide* alpha = work.record(member, kByTarget, 0) + entry.state;
    const Wide* beta = work.record(member, kBySource, 1) + target;
    const Wide* factors = work.slot_factors[member] + entry.other;
    double count = segment == work.segments - 1 ? 0.0 : work.counts[member][e];
    NOPS_UNROLL_4
    for (int64_t i = frames - 1; i >= 0; --i) {
      const Wide ends = times(alpha[i * work.extents.states], beta[i * work.extents.states]);
      count += probability_of(times(ends, times(entry.weight, factors[i * work.extents.slots])));
    }
    work.counts[member][e] = count;
  }
}

// Each row of the grid has the members that use one automaton: all of them, where it is shared.
__global__ void __launch_bounds__(kEdgeThreads)
    weight_gradient_kernel(const FsaParams params, const Workspace<Wide> work) {
  const bool shared = params.shares_automaton();
  const int64_t first = blockIdx.y;
  const int64_t end = shared ? work.members : first + 1;
  if (work.graph[first]->status == kBadIndex) return;
  const FsaView fsa(params.fsa.data, shared ? 0 : work.first_sequence + first);

  for (int64_t e = first_item(); e < fsa.edges; e += item_stride()) {
    double gradient = shared && work.first_sequence > 0 ? work.shared_counts[0][e] : 0.0;
    for (int64_t member = first; member < end; ++member) {
      const int32_t status = work.sequence[member]->status;
      const double scale = scale_of(params, work.first_sequence + member);
      if (status == kOk) gradient += scale * work.counts[member][e];
      if (status == kNotFinite && scale != 0) gradient = NAN;
    }
    if (shared) work.shared_counts[0][e] = gradient;
    params.d_weights[fsa.arrival_edge[e]] = static_cast<float>(gradient);
  }
}

__global__ void __launch_bounds__(kEdgeThreads)
    clear_kernel(const Vector<float> values, const int64_t count) {
  for (int64_t i = first_item(); i < count; i += item_stride()) values[i] = 0.0F;
}

// A block takes one row at a time.
__global__ void __launch_bounds__(kPosteriorThreads) scale_kernel(const ScaleParams params) {
  for (int64_t row = blockIdx.x; row < params.frames * params.sequences; row += gridDim.x) {
    params.scale_row(row, thread_index(), thread_count());
  }
}

}  // namespace

void scale_rows(const Device& device, const ScaleParams& params, cudaStream_t stream) {
  launch(scale_kernel, strided_grid(device, params.frames * params.sequences, 1),
         block_for(params.labels / 4, kPosteriorThreads), 0, stream, params);
}

void clear_weight_gradient(const FsaCall& call) {
  const int64_t edges = call.params.bounds.edges;
  launch(clear_kernel, strided_grid(call.device, edges, kEdgeThreads), kEdgeThreads, 0, call.stream,
         call.params.d_weights, edges);
}

void add_posteriors(const FsaCall& call, const Workspace<Wide>& work, int64_t segment) {
  const Extents& extents = work.extents;
  const int64_t staged_bytes = kBlockCellBytes + 2 * extents.states * int64_t{sizeof(Wide)};
  const bool stages = staged_bytes <= call.device.shared_bytes_per_block;
  launch(posteriors_kernel, call.grid(work.segment_frames, work.members),
         block_for(std::max(extents.states / 4, extents.edges / 8), kPosteriorThreads),
         stages ? staged_bytes : kBlockCellBytes, call.stream, call.params, work, segment, stages);
}

void count_edges(const FsaCall& call, const Workspace<Wide>& work, int64_t segment) {
  launch(counts_kernel, call.grid(ceil_div(work.extents.edges, kEdgeThreads), work.members),
         block_for(work.extents.edges, kEdgeThreads), 0, call.stream, call.params, work, segment);
}

void write_weight_gradient(const FsaCall& call, const Workspace<Wide>& work) {
  const int64_t automata = call.params.shares_automaton() ? 1 : work.members;
  launch(weight_gradient_kernel, call.grid(ceil_div(work.extents.edges, kEdgeThreads), automata),
         block_for(work.extents.edges, kEdgeThreads), 0, call.stream, call.params, work);
}

}  // namespace nops::cuda
