// Reads float32 vectors and matrices from a safetensors file, on a little-endian machine.
//
// The file is the length of its header as a uint64, that header in JSON, and the tensors' bytes.
// In Python, safetensors.torch.save_file(model.state_dict(), path) writes one.
#pragma once

#include <nativeops/nativeops.hpp>
#include <nlohmann/json.hpp>

class Safetensors {
 public:
  explicit Safetensors(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot open " + path);
    data_.assign(std::istreambuf_iterator<char>(file), {});
    uint64_t length = 0;
    data_.copy(reinterpret_cast<char*>(&length), sizeof length);
    if (data_.size() >= sizeof length && length <= data_.size() - sizeof length) {
      header_ = nlohmann::json::parse(data_.substr(sizeof length, length), nullptr, false);
    }
    if (!header_.is_object()) throw std::runtime_error(path + " is not a safetensors file");
    data_.erase(0, sizeof length + length);
  }

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const auto& entry : header_.items()) {
      if (entry.key() != "__metadata__") all.push_back(entry.key());
    }
    return all;
  }

  // An array without a shape if the file lacks the name.
  [[nodiscard]] nativeops::Floats read(const std::string& name) const {
    if (!header_.contains(name)) return {};
    const nlohmann::json& entry = header_[name];
    if (entry.at("dtype") != "F32")
      throw std::runtime_error(name + " is not float32: save the model after .float()");
    const auto shape = entry.at("shape").get<std::vector<int64_t>>();
    const auto [first, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    if (first > end || end > data_.size()) throw std::runtime_error("the file ends within " + name);
    const double bytes = shape.size() == 1   ? 4.0 * shape[0]
                         : shape.size() == 2 ? 4.0 * shape[0] * shape[1]
                                             : -1;
    if (bytes != end - first)
      throw std::runtime_error(name + " is no vector or matrix of its stated size");
    auto values =
        shape.size() == 1 ? nativeops::Floats(shape[0]) : nativeops::Floats(shape[0], shape[1]);
    std::copy(&data_[first], &data_[end], reinterpret_cast<char*>(values.begin()));
    return values;
  }

 private:
  nlohmann::json header_;
  std::string data_;
};
