// The memory of a sweep that is followed by one in the other direction.
//
// Step i turns state vector i into vector i + 1. Its *record* is the frame's table and that result.
// Where the records of all steps do not fit, the steps are cut into segments: the forward sweep
// keeps each segment's first vector and the last segment's records, and the backward sweep
// recomputes the others. Recomputing repeats the same arithmetic, so the results do not depend on
// the tape's size.
#pragma once

#include <cmath>

#include "kernels/fsa/cpu/work.h"

namespace nops::cpu {

class Tape {
 public:
  static int64_t fewest_records(int64_t steps, bool goes_back) {
    const auto root = static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(steps))));
    return goes_back ? std::max<int64_t>(3, std::min(2 * root, steps + 1)) : 3;
  }

  // A longer tape would leave the caches, and reading it back from memory is slower than
  // recomputing.
  static int64_t preferred_records(int64_t steps, bool goes_back, int64_t record_floats) {
    constexpr int64_t kCachedFloats = 1 << 20;
    const int64_t cached = goes_back ? std::min(steps + 1, kCachedFloats / record_floats) : 0;
    return std::max(fewest_records(steps, goes_back), cached);
  }

  Tape(const FsaWorker& worker, RecordShape shape, int64_t steps, bool goes_back)
      : memory_(worker.tape), shape_(shape), steps_(steps), goes_back_(goes_back) {
    const int64_t records = std::min(worker.tape_floats / shape.floats(),
                                     preferred_records(steps, goes_back, shape.floats()));
    while (goes_back && segments_ * (records - segments_) < steps) ++segments_;
    segment_steps_ = records - segments_;
  }

  [[nodiscard]] float* first_row() const { return row(0); }

  // Calls forward(step, before, table, after) on each step, and returns the last vector.
  template <class Forward>
  [[gnu::always_inline]] const float* sweep_forward(const Forward& forward) const {
    const float* before = first_row();
    for (int64_t segment = 0; segment < segments_; ++segment) {
      const Range steps = steps_of(segment);
      const bool is_last = segment == segments_ - 1;
      for (int64_t step = steps.begin; step < steps.end; ++step) {
        int64_t record = segments_ + (is_last && goes_back_ ? step - steps.begin : step % 2);
        if (!is_last && step == steps.end - 1) record = segment + 1;
        forward(step, before, table(record), row(record));
        before = row(record);
      }
    }
    return before;
  }

  // Calls backward(step, before, table, after) on each step, last to first.
  template <class Forward, class Backward>
  [[gnu::always_inline]] void sweep_backward(const Forward& forward,
                                             const Backward& backward) const {
    for (int64_t segment = segments_ - 1; segment >= 0; --segment) {
      const Range steps = steps_of(segment);
      const auto visit = [&](const auto& function, int64_t i) {
        const int64_t record = segments_ + i;
        function(steps.begin + i, row(i == 0 ? segment : record - 1), table(record), row(record));
      };
      for (int64_t i = 0; i < steps.size() && segment != segments_ - 1; ++i) visit(forward, i);
      for (int64_t i = steps.size() - 1; i >= 0; --i) visit(backward, i);
    }
  }

 private:
  // The first segment is the short one, so that the least is recomputed.
  [[nodiscard]] Range steps_of(int64_t segment) const {
    const int64_t end = steps_ - (segments_ - 1 - segment) * segment_steps_;
    return {segment == 0 ? 0 : end - segment_steps_, end};
  }
  [[nodiscard]] float* table(int64_t record) const { return memory_ + record * shape_.floats(); }
  [[nodiscard]] float* row(int64_t record) const { return table(record) + shape_.table_floats; }

  float* memory_;
  RecordShape shape_;
  int64_t steps_;
  bool goes_back_;
  int64_t segments_ = 1;
  int64_t segment_steps_ = 0;
};

}  // namespace nops::cpu
