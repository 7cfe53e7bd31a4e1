// What follows from alpha at a sequence's end: the loss, the status and the outputs that only
// repeat them; and Viterbi's way back from the best final state. Each sequence gets one warp.
#include "kernels/fsa/cuda/weights.h"
#include "kernels/fsa/format.h"

namespace nops::cuda {
namespace {

template <class Weight>
__global__ void __launch_bounds__(kWarp)
    close_kernel(const FsaParams params, const Workspace<Weight> work) {
  const auto member = static_cast<int>(blockIdx.x);
  const int64_t b = work.first_sequence + member;
  Sequence& sequence = *work.sequence[member];
  const int32_t length = sequence.length;

  const Weight* alpha = work.checkpoint(member, work.segments);
  const Weight* finals = work.finals[member];
  const int states = work.graph[member]->states;
  auto sum = Sum<Weight>::of(impossible<Weight>(), 0);
  NOPS_UNROLL_4
  for (int state = lane_index(); state < states; state += kWarp) {
    sum.add(Sum<Weight>::of(times(alpha[state], finals[state]), state));
  }
  add_neighbours(sum, kWarp, kWarp);

  int32_t status = kOk;
  float loss = 0;
  if (lane_index() == 0) {
    const double cost = cost_of(sum.weight()) + static_cast<double>(sequence.offset_whole) +
                        static_cast<double>(sequence.offset_fraction) / kOffsetUnitsPerWhole;
    status = sequence.status == kOk && cost == INFINITY ? int32_t{kNoPath} : sequence.status;
    loss = status == kOk ? static_cast<float>(cost) : status == kNoPath ? INFINITY : NAN;
    sequence.status = status;
    if constexpr (kIsViterbi<Weight>) {
      sequence.path_state = sum.position;
    } else {
      sequence.total = sum.weight();
    }
    if (params.loss.present) params.loss[b] = loss;
    if (params.status.present) params.status[b] = status;
  }
  status = __shfl_sync(kAllLanes, status, 0);
  loss = __shfl_sync(kAllLanes, loss, 0);

  if (params.obs_scores.present) {
    for (int64_t t = lane_index(); t < params.frames; t += kWarp) {
      params.obs_scores(t, b) = status != kNoPath && is_marked_real(params, t, b) ? loss : 0.0F;
    }
  }
  if (params.path_labels.present || params.path_edges.present) {
    const int64_t traced = status == kOk ? length : 0;
    for (int64_t t = traced + lane_index(); t < params.frames; t += kWarp) {
      if (params.path_labels.present) params.path_labels(t, b) = -1;
      if (params.path_edges.present) params.path_edges(t, b) = -1;
    }
  }
}

// All lanes follow the path through 32 frames, and each then writes one of them. So only the loads
// that find the previous state lie on the chain from frame to frame.
__global__ void __launch_bounds__(kWarp)
    trace_kernel(const FsaParams params, const Workspace<double> work, const int64_t segment) {
  const auto member = static_cast<int>(blockIdx.x);
  const int64_t b = work.first_sequence + member;
  Sequence& sequence = *work.sequence[member];
  if (sequence.status != kOk) return;
  const FsaView fsa(params.fsa.data, params.shares_automaton() ? 0 : b);
  const Entry<double>* entries = work.entries_of(member, kByTarget);

  int32_t state = sequence.path_state;
  for (int end = work.frames_in(segment, sequence.length); end > 0; end -= kWarp) {
    const int count = min(end, kWarp);
    int32_t own = 0;
    for (int k = 0; k < count; ++k) {
      const int32_t position = work.record(member, kByTarget, end - k)[state];
      if (k == lane_index()) own = position;
      state = entries[position].state;
    }
    if (lane_index() >= count) continue;
    const int64_t t = segment * work.segment_frames + end - 1 - lane_index();
    if (params.path_labels.present) params.path_labels(t, b) = fsa.labels[entries[own].other];
    if (params.path_edges.present) params.path_edges(t, b) = fsa.arrival_edge[own];
  }
  __syncwarp();
  if (lane_index() == 0) sequence.path_state = state;
}

}  // namespace

template <class Weight>
void close_sequences(const FsaCall& call, const Workspace<Weight>& work) {
  launch(close_kernel<Weight>, static_cast<unsigned>(work.members), kWarp, 0, call.stream,
         call.params, work);
}
template void close_sequences(const FsaCall&, const Workspace<Wide>&);
template void close_sequences(const FsaCall&, const Workspace<double>&);

void trace_back(const FsaCall& call, const Workspace<double>& work, int64_t segment) {
  launch(trace_kernel, static_cast<unsigned>(work.members), kWarp, 0, call.stream, call.params,
         work, segment);
}

}  // namespace nops::cuda
