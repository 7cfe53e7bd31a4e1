// The inputs of the automaton operations, their float64 references, and their calls.
#pragma once

#include "tests/fsa/automata.h"
#include "tests/support/call.h"

namespace nops::test {

inline constexpr int32_t kKinds[] = {NOPS_KIND_COST, NOPS_KIND_LOG_PROB, NOPS_KIND_LOGITS};

enum class Op { kFullSum, kFullSumGradient, kCtcLoss, kCtcLossGradient, kBaumWelch, kViterbi };

struct Prepared {
  nops_fsa_bounds bounds;
  Bytes buffer;
};

struct FsaCase {
  int32_t kind = NOPS_KIND_COST;
  Array scores, lengths, d_loss;
  bool standard_normal = false;  // the scores are, so a tighter bound holds
  int32_t gradient_dtype = NOPS_FLOAT32;
  Automata automata;
  Array weights;                             // per call
  std::shared_ptr<const Prepared> prepared;  // optional: spares each call its own preparation

  // For ctc_loss. The other operations and the references read `automata`.
  Array targets, target_lens;
  int32_t blank = 0;
  bool label_loop = true;
  void set_targets(const Array& new_targets, const Array& new_target_lens = {});

  [[nodiscard]] int64_t frames() const { return scores.shape[0]; }
  [[nodiscard]] int64_t sequences() const { return scores.shape[1]; }
  [[nodiscard]] int64_t labels() const { return scores.shape[2]; }
  [[nodiscard]] int64_t length(int64_t b) const {
    return lengths.present() ? static_cast<int64_t>(lengths(b)) : frames();
  }
  [[nodiscard]] double loss_gradient(int64_t b) const { return d_loss.present() ? d_loss(b) : 1; }
  [[nodiscard]] bool shared() const { return automata.count() == 1 && sequences() > 1; }
  // The bound e of the stated accuracy.
  [[nodiscard]] double tolerance() const { return 1e-5 + 1e-7 * static_cast<double>(frames()); }
  [[nodiscard]] double gradient_tolerance() const {
    return standard_normal && frames() <= 4000 ? 1e-5 : tolerance();
  }

  void fill_padding(double value);
  // One sequence as a batch of its own.
  [[nodiscard]] FsaCase only(int32_t b) const;
  // The operations that take these inputs.
  [[nodiscard]] std::vector<Op> operations() const;
  [[nodiscard]] std::string describe() const;
};

// Standard normal scores of a seeded kind; mostly with ragged lengths, NaN in the padding and
// unequal d_loss. It has no automata yet.
FsaCase random_scores(Random& random, int64_t frames, int64_t sequences, int64_t labels);
// Those with random automata, and at times weights per call.
FsaCase random_fsa_case(Random& random, int64_t frames, int64_t sequences, const Recipe& recipe);
// Those with random targets of up to `target_len` labels.
FsaCase random_ctc_case(Random& random, int64_t frames, int64_t sequences, int64_t labels,
                        int64_t target_len);

// Makes the automata inputs of a call, with `prefix` before their names.
void place_arrays(Call& call, nops_fsa_arrays& fields, const Automata& automata,
                  const std::string& prefix = "");

// nops_fsa_prepare, which fills `fsa`.
Call fsa_prepare(const Automata& automata, nops_fsa& fsa, const Setup& setup = {});
Prepared prepare(const Automata& automata, const Setup& setup = {});

Call fsa_call(const Backend& backend, Op op, const FsaCase& fsa, const Setup& setup = {});
Results run_fsa(const Backend& backend, Op op, const FsaCase& fsa, const Setup& setup = {});

Call scale_gradient(const Backend& backend, const Array& unscaled, const Array& d_loss,
                    const Setup& setup = {});

// The stated accuracy for each array of `actual`, exact zeros where they are promised, and a valid
// path from Viterbi.
void expect_fsa(const FsaCase& fsa, const Results& actual, const Results& reference);
// Every operation on every backend, against the reference, with the same bits at each thread count.
void check_fsa(const FsaCase& fsa, const Setup& setup = {});
void check_fsa(const FsaCase& fsa, const Results& reference, const std::vector<Op>& operations,
               const Setup& setup = {});

}  // namespace nops::test
