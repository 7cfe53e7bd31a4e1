// Trains a recogniser for strings of spoken digits, tests it, and draws one soft alignment.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numbers>
#include <numeric>

#include "model.h"
#include "picture.h"

namespace digits {
namespace {

constexpr size_t kBatchSize = 8;
constexpr float kLearningRate = 0.005F;
constexpr const char* kPicture = "alignment.svg";

void train(Model& model, const std::vector<Recording>& recordings, int epochs,
           std::mt19937& random) {
  const auto start = std::chrono::steady_clock::now();
  for (int epoch = 0; epoch < epochs; ++epoch) {
    const std::vector<DigitString> strings = make_strings(recordings, random);
    const float rate = kLearningRate * (1 + std::cos(std::numbers::pi * epoch / epochs)) / 2;
    double loss = 0;
    for (size_t first = 0; first < strings.size(); first += kBatchSize) {
      const std::span some(&strings[first], std::min(kBatchSize, strings.size() - first));
      loss += model.train(make_batch(some, &random), rate);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::printf("epoch %2d/%d  loss per digit %.4f  %5.1f s\n", epoch + 1, epochs,
                loss / recordings.size(), elapsed.count());
    std::fflush(stdout);
  }
}

// The fewest substitutions, insertions and deletions.
int edit_distance(const std::string& from, const std::string& to) {
  std::vector<int> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    int diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const int best = std::min({diagonal + (letter != to[j - 1]), row[j] + 1, row[j - 1] + 1});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

void test(Model& model, const std::vector<Recording>& recordings) {
  std::mt19937 random(2);
  const std::vector<DigitString> strings = make_strings(recordings, random);
  const std::vector<std::string> transcripts = model.transcribe(make_batch(strings));
  int errors = 0;
  std::printf("\n%-10s%s\n", "said", "recognised");
  for (size_t b = 0; b < strings.size(); ++b) {
    std::string said;
    for (const Recording* recording : strings[b]) said += std::to_string(recording->digit);
    errors += edit_distance(said, transcripts[b]);
    if (b < 8) std::printf("%-10s%s\n", said.c_str(), transcripts[b].c_str());
  }
  std::printf("\n%d errors in %zu digits, in %zu strings\n", errors, recordings.size(),
              strings.size());
  std::printf("test digit error: %.1f%%\n", 100.0 * errors / recordings.size());

  const auto shorter = [](const auto& a, const auto& b) { return a.size() < b.size(); };
  const Batch longest = make_batch({std::max_element(strings.begin(), strings.end(), shorter), 1});
  draw_alignment(kPicture, longest, model.align(longest));
  std::printf("A soft alignment is drawn in %s\n", std::filesystem::absolute(kPicture).c_str());
}

}  // namespace
}  // namespace digits

int main(int argc, char** argv) try {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
    std::fprintf(stderr, "usage: spoken_digits [FOLDER of the Free Spoken Digit Dataset]\n");
    return 2;
  }
  const bool speech = argc == 2;
  if (!speech) {
    std::printf(
        "No folder given: training on generated tones, not on speech. For speech, give a folder\n"
        "of the Free Spoken Digit Dataset (github.com/Jakobovski/free-spoken-digit-dataset).\n");
  }
  const digits::Corpus corpus = speech ? digits::read_corpus(argv[1]) : digits::generate_corpus();
  const nativeops::Context context;
  std::printf("%zu recordings to train on and %zu to test on; %s kernels, %d thread(s)\n",
              corpus.train.size(), corpus.test.size(), context.info().device_name,
              context.info().threads);

  std::mt19937 random(1);
  digits::Model model(context, random);
  digits::train(model, corpus.train, speech ? 40 : 25, random);
  digits::test(model, corpus.test);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
