// Times the library on a GPU beside cuDNN, and checks the results of both against the CPU's. Prints
// rows for gpu-check's table, with tabs between: name, result, our ms, the peer's, ratio, target.
//
//   gpu-benchmarks            every workload
//   gpu-benchmarks --device   names the GPU, or says why there is none
//   gpu-benchmarks --smoke    checks the results on small stand-ins, and prints no times
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <random>

#include "bench/cuda/job.h"

namespace bench {
namespace {

bool smoke = false;
bool all_correct = true;

Floats normal(Floats array, double scale) {
  static std::mt19937 random(1);
  std::normal_distribution<float> distribution(0, static_cast<float>(scale));
  for (float& value : array) value = distribution(random);
  return array;
}

// Null for the CPU.
using Path = std::optional<int32_t>;

struct Runner {
  explicit Runner(Path path) : options(options_for(path)), memory(path.has_value()) {}

  static nops_context_options options_for(Path path) {
    auto options = make_args<nops_context_options>();
    options.backend = path ? NOPS_BACKEND_CUDA : NOPS_BACKEND_CPU;
    options.lstm_path = path.value_or(0);
    return options;
  }

  nops_context_options options;
  Context context{&options};
  Memory memory;
};

Job library_job(const LstmInputs& in, Path path) {
  const auto runner = std::make_shared<Runner>(path);
  Memory& memory = runner->memory;
  const auto transposed = [&](const Floats& w) { return nops_transposed(memory.copy_of(w), 0, 1); };
  auto args = make_args<nops_lstm_args>();
  args.gate_order = NOPS_GATES_IFGO;
  args.training = in.training ? 1 : 0;
  args.x = memory.copy_of(in.x);
  args.w_in = transposed(in.w_in);
  args.w = transposed(in.w);
  args.b = memory.copy_of(in.b);
  args.lengths = memory.copy_of(in.lengths);
  args.y = memory.copy_of(in.d_y);
  const nops_sizes sizes = sizes_of(runner->context, kLstmForward, args);
  int64_t scratch_bytes = sizes.scratch_bytes;
  if (in.training) {
    args.saved = memory.bytes(sizes.saved_bytes);
    args.d_y = memory.copy_of(in.d_y);
    args.d_x = memory.copy_of(in.x);
    args.d_w_in = transposed(in.w_in);
    args.d_w = transposed(in.w);
    args.d_b = memory.copy_of(in.b);
    scratch_bytes =
        std::max(scratch_bytes, sizes_of(runner->context, kLstmBackward, args).scratch_bytes);
  }
  args.scratch = memory.bytes(scratch_bytes);
  return {[=] {
            check(nops_lstm_forward(runner->context.get(), &args));
            if (args.training != 0) check(nops_lstm_backward(runner->context.get(), &args));
          },
          [=, &in, &memory] {
            if (!in.training) return std::vector{memory.read(args.y.data, in.d_y)};
            return std::vector{memory.read(args.y.data, in.d_y), memory.read(args.d_x.data, in.x),
                               memory.read(args.d_w_in.data, in.w_in),
                               memory.read(args.d_w.data, in.w)};
          }};
}

// The loss and its gradient from logits. `args` has what is particular to the operation.
template <class Args>
Job gradient_job(const std::shared_ptr<Runner>& runner, const Floats& logits, Args args,
                 Operation<Args> operation) {
  Memory& memory = runner->memory;
  const Floats loss(logits.shape(1));
  args.kind = NOPS_KIND_LOGITS;
  args.scores = memory.copy_of(logits);
  args.d_scores = memory.copy_of(logits);
  args.loss = memory.copy_of(loss);
  args.scratch = memory.bytes(sizes_of(runner->context, operation, args).scratch_bytes);
  return {[=] { check(operation.run(runner->context.get(), &args)); },
          [=, &logits, &memory] {
            return std::vector{memory.read(args.loss.data, loss),
                               memory.read(args.d_scores.data, logits)};
          }};
}

Job library_job(const CtcInputs& in, Path path) {
  const auto runner = std::make_shared<Runner>(path);
  auto args = make_args<nops_ctc_loss_args>();
  args.targets = runner->memory.copy_of(in.targets);
  return gradient_job(runner, in.logits, args, kCtcLossGradient);
}

struct GraphInputs {
  Floats logits;
  Automata graph;
};

Job library_job(const GraphInputs& in, Path path) {
  const auto runner = std::make_shared<Runner>(path);
  auto args = make_args<nops_full_sum_args>();
  args.fsa = {in.graph.bounds, runner->memory.copy_of(in.graph.buffer)};
  return gradient_job(runner, in.logits, args, kFullSumGradient);
}

std::vector<Floats> results_of(const Job& job) {
  job.run();
  check_cuda(cudaDeviceSynchronize());
  return job.results();
}

// Relative, in 2-norms. NaN never agrees.
bool agree(const std::vector<Floats>& actual, const std::vector<Floats>& expected, double bound) {
  for (size_t i = 0; i < expected.size(); ++i) {
    double error = 0;
    double norm = 0;
    for (int64_t j = 0; j < expected[i].size(); ++j) {
      error += std::pow(actual[i][j] - expected[i][j], 2);
      norm += std::pow(expected[i][j], 2);
    }
    if (!(error <= bound * bound * norm)) return false;
  }
  return true;
}

// The median of each job's milliseconds, from interleaved runs.
std::vector<float> median_times(const std::vector<Job>& jobs) {
  const int warm_up_runs = smoke ? 0 : 3;
  const int timed_runs = smoke ? 1 : 21;
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check_cuda(cudaEventCreate(&start));
  check_cuda(cudaEventCreate(&stop));
  std::vector<std::vector<float>> times(jobs.size());
  for (int run = -warm_up_runs; run < timed_runs; ++run) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      check_cuda(cudaEventRecord(start, nullptr));
      jobs[i].run();
      check_cuda(cudaEventRecord(stop, nullptr));
      check_cuda(cudaEventSynchronize(stop));
      if (run >= 0) check_cuda(cudaEventElapsedTime(&times[i].emplace_back(), start, stop));
    }
  }
  check_cuda(cudaEventDestroy(start));
  check_cuda(cudaEventDestroy(stop));
  std::vector<float> medians;
  for (std::vector<float>& each : times) {
    std::sort(each.begin(), each.end());
    medians.push_back(each[timed_runs / 2]);
  }
  return medians;
}

using NamedPaths = std::vector<std::pair<const char*, int32_t>>;

template <class Inputs>
void compare(const std::string& name, const Inputs& inputs, const NamedPaths& paths,
             const char* target) {
  const std::vector<Floats> expected = results_of(library_job(inputs, std::nullopt));
  std::vector<Job> jobs;
  for (const auto& path : paths) jobs.push_back(library_job(inputs, path.second));
  if constexpr (requires { cudnn_job(inputs); }) {
    try {
      const Job peer = cudnn_job(inputs);
      // Loose, since float32 logarithms cost cuDNN's CTC gradient most of its digits.
      if (!agree(results_of(peer), expected, 5e-2)) throw std::runtime_error("its results differ");
      jobs.push_back(peer);
    } catch (const std::runtime_error& error) {
      std::printf("%s, cuDNN\tskipped: %s\n", name.c_str(), error.what());
    }
  }
  const std::vector<float> times = median_times(jobs);
  for (size_t i = 0; i < paths.size(); ++i) {
    const bool correct = agree(results_of(jobs[i]), expected, 1e-4);
    all_correct = all_correct && correct;
    std::printf("%s%s\t%s", name.c_str(), paths[i].first, correct ? "passed" : "FAILED");
    if (smoke) {
      std::printf("\n");
    } else if (jobs.size() > paths.size()) {
      std::printf("\t%.3f\t%.3f cuDNN\t%.2fx\t%s\n", times[i], times.back(),
                  times.back() / times[i], target);
    } else {
      std::printf("\t%.3f\t\t\t%s\n", times[i], target);
    }
  }
  std::fflush(stdout);
}

int64_t sized(int64_t full, int64_t in_smoke) { return smoke ? std::min(full, in_smoke) : full; }

void compare_lstms() {
  struct Workload {
    const char* name;
    int64_t frames, sequences, width, cells;
    bool training, ragged;
    const char* target;
  };
  for (const Workload& w : {Workload{"chunked", 50, 40, 1000, 500, true, false, "1.0x"},
                            {"ragged", 300, 16, 512, 512, true, true, "2x"},
                            {"small", 200, 8, 40, 128, true, true, ""},
                            {"single", 200, 1, 256, 256, false, false, ""}}) {
    const int64_t frames = sized(w.frames, 6);
    const int64_t cells = sized(w.cells, 16);
    const double scale = 1 / std::sqrt(cells);
    LstmInputs inputs{w.training,
                      Ints(w.sequences),
                      normal({frames, w.sequences, w.width}, 1),
                      normal({4 * cells, w.width}, 1 / std::sqrt(w.width)),
                      normal({4 * cells, cells}, scale),
                      normal(Floats(4 * cells), scale),
                      normal({frames, w.sequences, cells}, 1)};
    for (int64_t b = 0; b < w.sequences; ++b) {
      const int64_t padding = w.ragged ? (frames - frames / 3) * b / (w.sequences - 1) : 0;
      inputs.lengths[b] = static_cast<int32_t>(frames - padding);
    }
    compare(
        std::string("lstm ") + w.name, inputs,
        {{", per frame", NOPS_LSTM_PATH_PER_FRAME}, {", persistent", NOPS_LSTM_PATH_PERSISTENT}},
        w.target);
  }
}

void compare_automata() {
  struct Workload {
    const char* name;
    int64_t frames, sequences, labels, target_len;
  };
  const NamedPaths one_path{{"", NOPS_LSTM_PATH_DEFAULT}};
  std::mt19937 random(2);
  for (const Workload& w : {Workload{"chars", 500, 32, 32, 100},
                            {"bpe", 250, 16, 5000, 60},
                            {"long", 4000, 2, 32, 800}}) {
    CtcInputs inputs{normal({sized(w.frames, 8), w.sequences, w.labels}, 1),
                     Ints(w.sequences, sized(w.target_len, 3))};
    for (int32_t& label : inputs.targets) label = 1 + random() % (w.labels - 1);
    // torch_ctc.py reads the shape from the name.
    char name[80];
    std::snprintf(name, sizeof name, "ctc %s T=%ld B=%ld D=%ld L=%ld", w.name,
                  inputs.logits.shape(0), w.sequences, w.labels, inputs.targets.shape(1));
    compare(name, inputs, one_path, "");
  }

  const char* data = std::getenv("NATIVEOPS_TEST_DATA");
  if (data == nullptr || *data == 0) {
    std::printf("full_sum wsj\tskipped: NATIVEOPS_TEST_DATA is unset\n");
    return;
  }
  const GraphInputs inputs{normal({sized(700, 20), sized(128, 2), 84}, 1),
                           read_automaton(std::string(data) + "/wsj/denominator.txt")};
  compare("full_sum wsj", inputs, one_path, "100 ms on an H100");
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const std::string flag = argc > 1 ? argv[1] : "";
  if (argc > 2 || !(flag.empty() || flag == "--device" || flag == "--smoke")) {
    throw std::runtime_error("usage: gpu-benchmarks [--device | --smoke]");
  }
  const bench::Runner gpu(NOPS_LSTM_PATH_DEFAULT);
  if (flag == "--device") {
    std::printf("%s, %s\n", gpu.context.info().device_name, gpu.context.info().blas);
    return 0;
  }
  bench::smoke = flag == "--smoke";
  bench::compare_lstms();
  bench::compare_automata();
  return bench::all_correct ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
