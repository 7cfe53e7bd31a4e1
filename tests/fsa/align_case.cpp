#include "tests/fsa/align_case.h"

#include <algorithm>
#include <cmath>

namespace nops::test {
namespace {

using Path = std::vector<int64_t>;  // a state for each frame: 2 i for a blank, 2 i + 1 for a label

// One sequence's states, and what they cost before logits are normalised.
struct Trellis {
  Trellis(const AlignCase& align, int64_t b)
      : align(align), b(b), frames(align.ctc.length(b)), states(2 * align.target_len(b) + 1) {
    for (int64_t t = 0; t < frames; ++t) {
      double least = kInf;
      double sum = 0;
      for (int64_t d = 0; d < align.ctc.labels(); ++d) least = std::min(least, label_cost(t, d));
      for (int64_t d = 0; d < align.ctc.labels(); ++d) sum += std::exp(least - label_cost(t, d));
      cheapest.push_back(least);
      normalisers.push_back(align.ctc.kind == NOPS_KIND_LOGITS ? std::log(sum) - least : 0);
    }
  }

  [[nodiscard]] double label_cost(int64_t t, int64_t d) const {
    return (align.ctc.kind == NOPS_KIND_COST ? 1 : -1) * align.ctc.scores(t, b, d);
  }
  [[nodiscard]] int64_t label(int64_t s) const {
    return s % 2 == 0 ? align.ctc.blank : static_cast<int64_t>(align.ctc.targets(b, s / 2));
  }
  [[nodiscard]] bool in_gap(int64_t t, int64_t s) const {
    return s % 2 == 0 && align.gaps.present() && align.gaps(b, s / 2) != 0 &&
           cheapest[t] + align.gap_penalty < label_cost(t, label(s));
  }
  [[nodiscard]] double cost(int64_t t, int64_t s) const {
    return in_gap(t, s) ? cheapest[t] + align.gap_penalty : label_cost(t, label(s));
  }
  [[nodiscard]] int64_t farthest_move_into(int64_t s) const {
    return s >= 3 && s % 2 == 1 && label(s) != label(s - 2) ? 2 : std::min<int64_t>(s, 1);
  }

  const AlignCase& align;
  int64_t b, frames, states;
  std::vector<double> cheapest, normalisers;
};

bool viterbi_path(const Trellis& trellis, Path& path) {
  std::vector<double> best(trellis.states, kInf);
  std::vector<uint8_t> moves(trellis.frames * trellis.states);
  best[0] = 0;
  for (int64_t t = 0; t < trellis.frames; ++t) {
    for (int64_t s = trellis.states - 1; s >= 0; --s) {
      uint8_t& move = moves[t * trellis.states + s];
      for (int64_t k = 1; k <= trellis.farthest_move_into(s); ++k) {
        if (best[s - k] < best[s - move]) move = k;
      }
      best[s] = best[s - move] + trellis.cost(t, s);
    }
  }
  int64_t s = trellis.states - 1;
  if (s > 0 && best[s - 1] < best[s]) --s;
  if (best[s] == kInf) return false;
  path.resize(trellis.frames);
  for (int64_t t = trellis.frames - 1; t >= 0; s -= moves[t-- * trellis.states + s]) path[t] = s;
  return true;
}

// Of equally cheap paths, the one that is furthest along on each frame.
bool enumerated_path(const Trellis& trellis, Path& best) {
  double least = kInf;
  Path path;
  const std::function<void(int64_t, double)> extend = [&](int64_t from, double cost) {
    const auto t = std::ssize(path);
    if (t == trellis.frames) {
      if (from < trellis.states - 2 || cost > least) return;
      if (cost < least || best.empty()) best = path;
      std::ranges::transform(best, path, best.begin(),
                             [](auto a, auto b) { return std::max(a, b); });
      least = cost;
      return;
    }
    for (int64_t s = from; s < trellis.states && s - from <= 2; ++s) {
      if (s - from > trellis.farthest_move_into(s)) continue;
      path.push_back(s);
      extend(s, cost + trellis.cost(t, s));
      path.pop_back();
    }
  };
  extend(0, 0);
  return least < kInf;
}

Results results_of(const AlignCase& align, bool (*find)(const Trellis&, Path&)) {
  const Shape frames{align.ctc.frames(), align.ctc.sequences()};
  Results results;
  auto& out = results.arrays = {
      {"labels", filled(frames, -1)},
      {"positions", filled(frames, -1)},
      {"frame_costs", filled(frames, 0)},
      {"in_gap", filled(frames, 0)},
      {"spans", filled({frames[1], align.ctc.targets.shape[1], 2}, -1)},
      {"cost", filled({frames[1]}, kInf)},
      {"status", filled({frames[1]}, NOPS_SEQUENCE_NO_PATH)},
  };
  for (int64_t b = 0; b < frames[1]; ++b) {
    const Trellis trellis(align, b);
    Path path;
    if (!find(trellis, path)) continue;
    out["cost"](b) = out["status"](b) = 0;
    for (int64_t t = 0; t < trellis.frames; ++t) {
      const int64_t s = path[t];
      const int64_t position = s / 2;
      out["labels"](t, b) = static_cast<double>(trellis.label(s));
      out["in_gap"](t, b) = trellis.in_gap(t, s) ? 1 : 0;
      out["cost"](b) += out["frame_costs"](t, b) = trellis.cost(t, s) + trellis.normalisers[t];
      if (s % 2 == 0) continue;
      out["positions"](t, b) = static_cast<double>(position);
      if (out["spans"](b, position, 0) < 0) out["spans"](b, position, 0) = static_cast<double>(t);
      out["spans"](b, position, 1) = static_cast<double>(t + 1);
    }
  }
  return results;
}

}  // namespace

Call ctc_align(const Backend& backend, const AlignCase& align, const Setup& setup) {
  const FsaCase& ctc = align.ctc;
  const Shape frames{ctc.frames(), ctc.sequences()};
  Call call("ctc_align", backend, setup, nops_ctc_align_sizes, nops_ctc_align);
  auto& args = *call.args<nops_ctc_align_args>();
  args.kind = ctc.kind;
  args.blank = ctc.blank;
  args.gap_penalty = align.gap_penalty;
  args.stream = call.device().stream();
  call.input("scores", args.scores, ctc.scores, Strides::kUnitLast);
  call.input("lengths", args.lengths, ctc.lengths);
  call.input("targets", args.targets, ctc.targets);
  call.input("target_lens", args.target_lens, ctc.target_lens);
  call.input("gaps", args.gaps, align.gaps);
  call.output("labels", args.labels, frames, Strides::kFree, NOPS_INT32);
  call.output("positions", args.positions, frames, Strides::kFree, NOPS_INT32);
  call.output("frame_costs", args.frame_costs, frames);
  call.output("in_gap", args.in_gap, frames, Strides::kFree, NOPS_UINT8);
  call.output("spans", args.spans, {frames[1], ctc.targets.shape[1], 2}, Strides::kFree,
              NOPS_INT32);
  call.output("cost", args.cost, {frames[1]});
  call.output("status", args.status, {frames[1]}, Strides::kFree, NOPS_INT32);
  call.scratch(args.scratch);
  return call;
}

Results reference_align(const AlignCase& align) { return results_of(align, viterbi_path); }
Results enumerate_alignments(const AlignCase& align) { return results_of(align, enumerated_path); }

}  // namespace nops::test
