// The automaton operations. Work is counted as the edges of each sequence's automaton times frames.
#include <cmath>
#include <cstdlib>

#include "bench/harness.h"
#include "bench/plain.h"
#include "bench/speech.h"

namespace bench {
namespace {

enum class Graph { kCtc, kStaircase, kHmm, kRandom, kDenominator, kSpeech };

struct Workload {
  Graph graph;
  int64_t frames, sequences, labels;
  int64_t size = 0;  // the target length, the edges of a random graph, or the repeats of speech
  int64_t max_scratch_bytes = int64_t{1} << 30;
  float spread = 1;  // of the scores
  float lead = 0;    // of one label in each frame, as in a trained model
};

// A file of the test data, or "" without that.
std::string data_path(const std::string& name) {
  const char* data = std::getenv("NATIVEOPS_TEST_DATA");
  return data == nullptr || *data == 0 ? "" : data + ("/" + name);
}

// A ring through all states, a loop on the end state, and random edges: 17 into a state on average.
Automata random_automata(int64_t sequences, int64_t edges, int32_t labels) {
  std::mt19937 random(3);
  const auto states = static_cast<int32_t>(edges / 17);
  Automata automata;
  automata.edges.reshape(4, sequences * edges);
  automata.weights = normal(Floats(sequences * edges), 1, 4);
  automata.start_end_states.reshape(2, sequences);
  for (int32_t b = 0; b < sequences; ++b) {
    automata.start_end_states.row(0)[b] = automata.start_end_states.row(1)[b] = b * states;
    for (int32_t i = 0; i < edges; ++i) {
      const int32_t from = i <= states ? i % states : random() % states;
      const int32_t to = i < states ? (i + 1) % states : i == states ? 0 : random() % states;
      const int64_t e = b * edges + i;
      automata.edges.row(0)[e] = b * states + from;
      automata.edges.row(1)[e] = b * states + to;
      automata.edges.row(2)[e] = random() % labels;
      automata.edges.row(3)[e] = b;
    }
  }
  automata.prepare();
  return automata;
}

// With normal scores, except for speech.
Automata make_automata(const Workload& workload, Ints& targets, Floats& scores) {
  if (workload.graph == Graph::kSpeech) {
    read_speech(data_path("aligned-digits.npz"), workload.size, scores, targets);
    return ctc_automata(targets);
  }
  scores = normal({workload.frames, workload.sequences, workload.labels}, workload.spread, 1);
  std::mt19937 leaders(5);
  for (int64_t row = 0; row < workload.frames * workload.sequences; ++row) {
    scores[row * workload.labels + leaders() % workload.labels] += workload.lead;
  }
  if (workload.graph == Graph::kDenominator) {
    const std::string path = data_path("wsj/denominator.txt");
    return path.empty() ? random_automata(1, 51022, workload.labels) : read_automaton(path);
  }
  if (workload.graph == Graph::kRandom) {
    return random_automata(workload.sequences, workload.size, workload.labels);
  }
  if (workload.graph == Graph::kStaircase) {
    Ints lens(workload.sequences);
    lens.fill(workload.size);
    auto args = make_args<nops_staircase_fsa_args>();
    args.with_loop = 1;
    args.seq_lens = lens.tensor();
    return build(nops_staircase_fsa_count, nops_staircase_fsa, args);
  }
  std::mt19937 random(2);
  targets.reshape(workload.sequences, workload.size);
  for (int32_t& label : targets) label = 1 + random() % (workload.labels - 1);
  if (workload.graph == Graph::kCtc) return ctc_automata(targets);
  auto args = make_args<nops_hmm_fsa_args>();
  args.loop = args.forward = 1;
  args.skip = 3;
  args.has_skip = 1;
  args.labels = targets.tensor();
  return build(nops_hmm_fsa_count, nops_hmm_fsa, args);
}

struct AutomatonJob : Job {
  explicit AutomatonJob(const Workload& workload)
      : workload(workload),
        automata(make_automata(workload, targets, scores)),
        result(workload.frames, workload.sequences, workload.labels),
        loss(workload.sequences) {
    const int64_t uses = workload.sequences / automata.bounds.sequences;
    edge_frames = 1.0 * automata.weights.size() * uses * workload.frames;
  }

  // Scaled so that a wrong loss and a wrong gradient both show.
  [[nodiscard]] double checksum() const override { return norm(loss) * (1 + norm(result)); }

  Workload workload;
  Ints targets;
  Floats scores;
  Automata automata;
  Floats result, loss;
};

struct Plain : AutomatonJob {
  using AutomatonJob::AutomatonJob;
  void run() override { plain_full_sum(automata, scores, loss, result); }
};

struct Prepare : AutomatonJob {
  explicit Prepare(const Workload& workload) : AutomatonJob(workload) {
    edge_frames = 0;
    edges = automata.weights.size();
  }
  void run() override { automata.prepare(); }
};

template <class Args>
struct Library : AutomatonJob {
  using AutomatonJob::AutomatonJob;

  // The preferred scratch, or the workload's budget: below the minimum, the call is refused.
  void choose(const Operation<Args>& chosen) {
    const int64_t preferred = sizes_of(context(), chosen, args).scratch_bytes;
    args.scratch = scratch.reshape(std::min(preferred, workload.max_scratch_bytes));
    operation = chosen.run;
  }
  void run() override { check(operation(context().get(), &args)); }

  Args args = make_args<Args>();
  nops_status (*operation)(nops_context*, const Args*) = nullptr;
};

enum class Outputs { kLoss, kGradient, kWeightGradient };

struct FullSum : Library<nops_full_sum_args> {
  FullSum(const Workload& workload, Outputs outputs) : Library(workload) {
    args.kind = NOPS_KIND_LOGITS;
    args.scores = scores.tensor();
    args.fsa = automata.prepared();
    args.loss = loss.tensor();
    if (outputs == Outputs::kLoss) {
      choose(kFullSum);
      return;
    }
    args.d_scores = result.tensor();
    if (outputs == Outputs::kWeightGradient) {
      args.weights = automata.weights.tensor();
      args.d_weights = d_weights.reshape(automata.weights.size());
    }
    choose(kFullSumGradient);
  }
  Floats d_weights;
};

struct CtcLoss : Library<nops_ctc_loss_args> {
  explicit CtcLoss(const Workload& workload) : Library(workload) {
    args.kind = NOPS_KIND_LOGITS;
    args.targets = targets.tensor();
    args.scores = scores.tensor();
    args.d_scores = result.tensor();
    args.loss = loss.tensor();
    choose(kCtcLossGradient);
  }
};

struct BaumWelch : Library<nops_fast_baum_welch_args> {
  explicit BaumWelch(const Workload& workload) : Library(workload) {
    args.am_scores = scores.tensor();
    args.fsa = automata.prepared();
    args.fwdbwd = result.tensor();
    args.obs_scores = loss.reshape(workload.frames, workload.sequences);
    choose(kFastBaumWelch);
  }
  [[nodiscard]] double checksum() const override { return norm(loss); }
};

struct Viterbi : Library<nops_viterbi_args> {
  explicit Viterbi(const Workload& workload) : Library(workload) {
    args.kind = NOPS_KIND_LOGITS;
    args.scores = scores.tensor();
    args.fsa = automata.prepared();
    args.labels = path.reshape(workload.frames, workload.sequences);
    args.cost = loss.tensor();
    choose(kViterbi);
  }
  Ints path;
};

struct CtcAlign : Library<nops_ctc_align_args> {
  CtcAlign(const Workload& workload, bool open_gaps) : Library(workload) {
    args.kind = NOPS_KIND_LOGITS;
    args.scores = scores.tensor();
    args.targets = targets.tensor();
    args.gap_penalty = 0.5;
    if (open_gaps) args.gaps = gaps.reshape(workload.sequences, targets.shape(1) + 1);
    gaps.fill(1);
    args.labels = path.reshape(workload.frames, workload.sequences);
    args.cost = loss.tensor();
    choose(kCtcAlign);
  }
  Bytes gaps;
  Ints path;
};

// `viterbi` names the job to compare with, if there is one.
void add_alignment(const std::string& name, const Workload& workload, const std::string& viterbi) {
  std::vector<Ratio> ratios;
  if (!viterbi.empty()) ratios.push_back({"x_viterbi", viterbi, Ratio::kSpeedUp, true});
  add(name, maker<CtcAlign>(workload, false), ratios);
  add(name + "_gaps", maker<CtcAlign>(workload, true), {{"time/closed", name, Ratio::kTime}});
}

// `plain` is the baseline's workload: a smaller one where the whole would take minutes.
void add_workload(const std::string& name, const Workload& workload, const Workload& plain) {
  const Ratio per_edge{"x_plain", name + "/plain"};
  const Ratio checked{"x_plain", per_edge.job, Ratio::kSpeedUp, plain.frames == workload.frames};
  add(per_edge.job, maker<Plain>(plain));
  add(name + "/full_sum", maker<FullSum>(workload, Outputs::kGradient), {checked});
  if (workload.graph == Graph::kCtc) add(name + "/ctc_loss", maker<CtcLoss>(workload), {checked});
  add(name + "/d_weights", maker<FullSum>(workload, Outputs::kWeightGradient), {checked});
  add(name + "/fast_baum_welch", maker<BaumWelch>(workload), {per_edge});
  add(name + "/loss_only", maker<FullSum>(workload, Outputs::kLoss));
  add(name + "/viterbi", maker<Viterbi>(workload));
  add(name + "/prepare", maker<Prepare>(workload));
}

// Time is linear where time/first, the time per edge and frame over the first row's, stays near 1.
void add_scaling(const std::string& name, const Workload& first, int64_t Workload::*dimension) {
  for (const bool viterbi : {false, true}) {
    const std::string prefix = name + (viterbi ? "/viterbi/" : "/full_sum/");
    const Ratio ratio{"time/first", prefix + std::to_string(first.*dimension), Ratio::kTime};
    for (const int factor : {1, 3, 10}) {
      Workload workload = first;
      workload.*dimension *= factor;
      const std::string job = prefix + std::to_string(workload.*dimension);
      if (viterbi) {
        add(job, maker<Viterbi>(workload), {ratio});
      } else {
        add(job, maker<FullSum>(workload, Outputs::kGradient), {ratio});
      }
    }
  }
}

}  // namespace

void add_automaton_jobs() {
  const std::pair<const char*, Workload> workloads[] = {
      {"fsa/chars", {Graph::kCtc, 500, 32, 32, 100}},
      {"fsa/bpe", {Graph::kCtc, 250, 16, 5000, 60}},
      {"fsa/long", {Graph::kCtc, 4000, 2, 32, 800}},
      {"fsa/staircase", {Graph::kStaircase, 100, 16, 100, 100}},
      {"fsa/hmm", {Graph::kHmm, 500, 32, 128, 150}},
  };
  for (const auto& [name, workload] : workloads) add_workload(name, workload, workload);
  // Without the test data, a random graph of the same size runs under another name.
  const std::string shared = data_path("").empty() ? "fsa/random_shared" : "fsa/wsj";
  Workload peaked{Graph::kDenominator, 700, 128, 84};
  Workload extreme = peaked;
  add_workload(shared, peaked, {Graph::kDenominator, 50, 4, 84});
  peaked.lead = 20;
  extreme.spread = 300;  // too much for plain doubles
  const Ratio over_normal{"time/normal", shared + "/full_sum", Ratio::kTime};
  add(shared + "/peaked", maker<FullSum>(peaked, Outputs::kGradient), {over_normal});
  add(shared + "/extreme", maker<FullSum>(extreme, Outputs::kGradient), {over_normal});

  const Workload huge{Graph::kCtc, 70000, 1, 30, 15500, int64_t{256} << 20};
  add("huge/viterbi", maker<Viterbi>(huge));
  add("huge/ctc_loss", maker<CtcLoss>(huge));
  add_alignment("align/chars", workloads[0].second, "fsa/chars/viterbi");
  add_alignment("align/noise", huge, "huge/viterbi");
  if (!data_path("").empty()) {
    const Workload twenty{Graph::kSpeech, 60148, 1, 32, 4};
    add("align/twenty_viterbi", maker<Viterbi>(twenty));
    add_alignment("align/twenty", twenty, "align/twenty_viterbi");
    add_alignment("align/hour", {Graph::kSpeech, 180444, 1, 32, 12, int64_t{256} << 20}, "");
  }

  add_scaling("linear/frames", {Graph::kCtc, 1000, 8, 32, 100}, &Workload::frames);
  add_scaling("linear/edges", {Graph::kRandom, 200, 4, 32, 2000}, &Workload::size);
}

}  // namespace bench
