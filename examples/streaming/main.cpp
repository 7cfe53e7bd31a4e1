// Streams frames through a PyTorch LSTM of any number of layers, with its weights in int8.
//
//   stream_lstm MODEL < frames > outputs
//
// MODEL comes from export.py. A frame is I raw floats, and is answered at once with H of them.
#include <nativeops/nativeops.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void check(nops_status status) {
  if (status != NOPS_OK) throw std::runtime_error(nops_last_error());
}

// Packed weights are fastest when they start on a cache line.
struct alignas(64) CacheLine {
  char bytes[64];
};

nops_tensor allocate(std::vector<CacheLine>& buffer, int64_t bytes) {
  buffer.resize(bytes / sizeof(CacheLine) + 1);
  return nops_bytes(buffer.data(), bytes);
}

int64_t weight_count(int64_t inputs, int64_t cells) { return 4 * cells * (inputs + cells + 1); }

// One layer, with the state that it carries from frame to frame.
class Layer {
 public:
  // `weights` are PyTorch's (4H, I) and (4H, H) matrices and the bias, one after the other.
  Layer(nops_context* context, const float* weights, int64_t inputs, int64_t cells)
      : context_(context), y_(cells), h_(cells), c_(cells) {
    const float* w = weights + 4 * cells * inputs;
    nops_lstm_pack_args pack{};
    pack.struct_size = sizeof pack;
    pack.gate_order = NOPS_GATES_IFGO;
    pack.precision = NOPS_PRECISION_INT8;
    pack.w_in = nops_transposed(nops_tensor2(NOPS_FLOAT32, weights, 4 * cells, inputs), 0, 1);
    pack.w = nops_transposed(nops_tensor2(NOPS_FLOAT32, w, 4 * cells, cells), 0, 1);
    pack.b = nops_tensor1(NOPS_FLOAT32, w + 4 * cells * cells, 4 * cells);
    nops_sizes sizes{};
    check(nops_lstm_pack_sizes(context, &pack, &sizes));
    pack.packed = allocate(packed_, sizes.result_bytes);
    check(nops_lstm_pack(context, &pack));

    args_.struct_size = sizeof args_;
    args_.gate_order = pack.gate_order;
    args_.packed = pack.packed;
    args_.x = nops_tensor3(NOPS_FLOAT32, nullptr, 1, 1, inputs);  // (T, B, I)
    args_.y = nops_tensor3(NOPS_FLOAT32, y_.data(), 1, 1, cells);
    args_.y0 = args_.y_final = nops_tensor2(NOPS_FLOAT32, h_.data(), 1, cells);
    args_.c0 = args_.c_final = nops_tensor2(NOPS_FLOAT32, c_.data(), 1, cells);
    check(nops_lstm_forward_sizes(context, &args_, &sizes));
    args_.scratch = allocate(scratch_, sizes.scratch_bytes);
  }
  // args_ points into the vectors, whose memory a move keeps and a copy would not.
  Layer(Layer&&) = default;

  // The output stays valid until the next step.
  std::vector<float>& step(std::vector<float>& frame) {
    args_.x.data = frame.data();
    check(nops_lstm_forward(context_, &args_));
    return y_;
  }

 private:
  nops_context* context_;
  nops_lstm_args args_{};
  std::vector<CacheLine> packed_, scratch_;
  std::vector<float> y_, h_, c_;
};

struct Model {
  int64_t inputs;
  std::vector<Layer> layers;
};

Model load(nops_context* context, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  struct {
    char magic[4];
    uint16_t layers, inputs, cells;
  } header{};
  file.read(reinterpret_cast<char*>(&header), sizeof header);
  if (!file || std::memcmp(header.magic, "LSTM", 4) != 0 || header.layers == 0 ||
      header.inputs == 0 || header.cells == 0) {
    throw std::runtime_error(path + " is not a model from export.py");
  }
  const int64_t count = weight_count(header.inputs, header.cells) +
                        (header.layers - 1) * weight_count(header.cells, header.cells);
  const uint64_t expected = sizeof header + count * sizeof(float);
  if (const uint64_t size = std::filesystem::file_size(path); size != expected) {
    throw std::runtime_error(path + " has " + std::to_string(size) +
                             " bytes, but its header calls for " + std::to_string(expected));
  }

  Model model{header.inputs, {}};
  for (int k = 0; k < header.layers; ++k) {
    const int64_t inputs = k == 0 ? header.inputs : header.cells;
    std::vector<float> weights(weight_count(inputs, header.cells));
    file.read(reinterpret_cast<char*>(weights.data()), weights.size() * sizeof(float));
    if (!file) throw std::runtime_error("cannot read " + path);
    model.layers.emplace_back(context, weights.data(), inputs, header.cells);
  }
  return model;
}

void stream(Model& model) {
  std::vector<float> frame(model.inputs);
  const size_t frame_bytes = frame.size() * sizeof(float);
  while (const size_t bytes = std::fread(frame.data(), 1, frame_bytes, stdin)) {
    if (bytes < frame_bytes) throw std::runtime_error("the input ends within a frame");
    std::vector<float>* values = &frame;
    for (Layer& layer : model.layers) values = &layer.step(*values);
    if (std::fwrite(values->data(), sizeof(float), values->size(), stdout) < values->size() ||
        std::fflush(stdout) != 0) {
      throw std::runtime_error("cannot write the output");
    }
  }
  if (std::ferror(stdin) != 0) throw std::runtime_error("cannot read the input");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: stream_lstm MODEL < frames > outputs");
  nops_context* context = nullptr;
  check(nops_context_create(nullptr, &context));
  const std::unique_ptr<nops_context, void (*)(nops_context*)> owner(context, nops_context_destroy);
  Model model = load(context, argv[1]);
  stream(model);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
