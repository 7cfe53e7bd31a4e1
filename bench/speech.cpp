#include "bench/speech.h"

#include <zip.h>

#include <array>
#include <cstring>
#include <memory>

#include "kernels/core/dtypes.h"

namespace bench {
namespace {

// The elements of an array in an .npz file, whose header must name `dtype`.
template <class T>
std::vector<T> read_array(const std::string& path, const std::string& name, const char* dtype) {
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(
      zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  zip_stat_t entry{};
  std::string bytes;
  if (archive && zip_stat(archive.get(), (name + ".npy").c_str(), 0, &entry) == 0) {
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
        zip_fopen_index(archive.get(), entry.index, 0), zip_fclose);
    bytes.resize(entry.size);
    bytes.resize(file ? std::max<int64_t>(zip_fread(file.get(), bytes.data(), entry.size), 0) : 0);
  }
  const size_t header = bytes.find('\n', 10);
  if (header == bytes.npos || bytes.find(dtype) > header) {
    throw std::runtime_error(path + " has no array " + name + " of dtype " + dtype);
  }
  std::vector<T> elements((bytes.size() - header - 1) / sizeof(T));
  std::memcpy(elements.data(), &bytes[header + 1], elements.size() * sizeof(T));
  return elements;
}

}  // namespace

void read_speech(const std::string& path, int64_t repeats, nativeops::Floats& scores,
                 nativeops::Ints& targets) {
  using Text = std::array<char32_t, 5>;
  const auto halves = read_array<uint16_t>(path, "log_probs", "<f2");
  const auto vocabulary = read_array<Text>(path, "vocabulary", "<U5");
  std::vector<int32_t> labels;
  const auto add = [&](char32_t letter) {
    labels.push_back(std::ranges::find(vocabulary, Text{letter}) - vocabulary.begin());
  };
  for (const Text& word : read_array<Text>(path, "words", "<U5")) {
    std::for_each(word.begin(), std::ranges::find(word, 0), add);
    add('|');
  }
  scores.reshape(repeats * std::ssize(halves) / std::ssize(vocabulary), 1, std::ssize(vocabulary));
  for (int64_t i = 0; i < scores.size(); ++i)
    scores[i] = nops::from_float16(halves[i % halves.size()]);
  targets.reshape(1, repeats * std::ssize(labels) - 1);
  for (int64_t i = 0; i < targets.size(); ++i) targets[i] = labels[i % labels.size()];
}

}  // namespace bench
