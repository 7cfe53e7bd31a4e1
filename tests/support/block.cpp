#include "tests/support/block.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace nops::test {
namespace {

// Watched bytes before the data. As a multiple of 16 alone, it keeps a buffer on a GPU no better
// aligned than the library may ask.
constexpr int64_t kLeadBytes = 48;

int64_t item_bytes(int32_t dtype) { return nops_dtype_bytes(dtype); }

template <class Item>
void put(uint8_t* bytes, double value) {
  const auto item = static_cast<Item>(value);
  std::memcpy(bytes, &item, sizeof item);
}

template <class Item>
Item get(const uint8_t* bytes) {
  Item item;
  std::memcpy(&item, bytes, sizeof item);
  return item;
}

nops_tensor choose_layout(int32_t dtype, const Shape& shape, Strides rule, Random* random) {
  nops_tensor tensor{};
  tensor.dtype = dtype;
  const int32_t rank = tensor.rank = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), tensor.shape);
  std::vector<int32_t> outer_to_inner(rank);
  std::iota(outer_to_inner.begin(), outer_to_inner.end(), 0);
  int64_t stride = 1;
  if (random != nullptr) {
    const auto order = random->permutation(rule == Strides::kUnitLast ? rank - 1 : rank);
    std::copy(order.begin(), order.end(), outer_to_inner.begin());
    if (rule == Strides::kFree) stride = random->pick({1, 1, 2});
  }
  for (int32_t k = rank - 1; k >= 0; --k) {
    const int32_t axis = outer_to_inner[k];
    const bool may_reverse = rule == Strides::kFree || (rule == Strides::kUnitLast && k < rank - 1);
    const bool reverse = random != nullptr && may_reverse && random->chance(0.2);
    tensor.strides[axis] = reverse ? -stride : stride;
    stride *= std::max<int64_t>(tensor.shape[axis], 1);
    if (random != nullptr) stride += random->pick({0, 0, 1, 5});
  }
  return tensor;
}

}  // namespace

Block::Block(Device& device, int32_t dtype, const Shape& shape, Strides rule, Random* random)
    : Block(device, choose_layout(dtype, shape, rule, random)) {}

Block::Block(Device& device, const nops_tensor& layout)
    : device_(device), tensor_(layout), shape_(layout.shape, layout.shape + layout.rank) {
  int64_t below = 0;
  int64_t above = 0;
  if (element_count(shape_) > 0) {
    above = 1;
    for (int32_t axis = 0; axis < layout.rank; ++axis) {
      const int64_t reach = (shape_[axis] - 1) * layout.strides[axis];
      (reach < 0 ? below : above) += std::abs(reach);
    }
  }
  const int64_t item = item_bytes(layout.dtype);
  allocate((below + above) * item, below * item, kPoison);
}

Block::Block(Device& device, int64_t bytes, uint32_t fill)
    : device_(device), tensor_(nops_bytes(nullptr, bytes)), shape_{bytes}, is_buffer_(true) {
  allocate((bytes + 15) / 16 * 16, 0, fill);
}

Block::~Block() { device_.release(data_, image_.size()); }

void Block::allocate(int64_t bytes, int64_t origin, uint32_t fill) {
  image_.resize(kLeadBytes + bytes);
  std::memcpy(image_.data(), &fill, sizeof fill);
  for (size_t done = sizeof fill; done < image_.size(); done *= 2) {
    std::memcpy(&image_[done], image_.data(), std::min(done, image_.size() - done));
  }
  data_ = device_.allocate(image_.size());
  device_.upload(data_, image_.data(), image_.size());
  origin_ = kLeadBytes + origin;
  tensor_.memory = device_.memory();
  tensor_.data = bytes > 0 ? data_ + origin_ : nullptr;
}

template <class Visit>
void Block::for_each_element(Visit visit) const {
  int64_t extents[4] = {1, 1, 1, 1};
  int64_t steps[4] = {};
  for (int32_t axis = 0; axis < tensor_.rank; ++axis) {
    extents[4 - tensor_.rank + axis] = shape_[axis];
    steps[4 - tensor_.rank + axis] = tensor_.strides[axis] * item_bytes(tensor_.dtype);
  }
  int64_t index = 0;
  for (int64_t i = 0; i < extents[0] * extents[1]; ++i) {
    const int64_t plane = origin_ + i / extents[1] * steps[0] + i % extents[1] * steps[1];
    for (int64_t j = 0; j < extents[2]; ++j) {
      for (int64_t k = 0; k < extents[3]; ++k) visit(index++, plane + j * steps[2] + k * steps[3]);
    }
  }
}

void Block::store(const Array& array) {
  if (array.shape != shape_) throw std::logic_error("the array does not fit the block");
  for_each_element([&, dtype = tensor_.dtype, image = image_.data()](int64_t i, int64_t offset) {
    if (dtype == NOPS_FLOAT32) put<float>(image + offset, array(i));
    if (dtype == NOPS_INT32) put<int32_t>(image + offset, array(i));
    if (dtype == NOPS_UINT8) put<uint8_t>(image + offset, array(i));
    if (dtype == NOPS_FLOAT16 || dtype == NOPS_BFLOAT16)
      put<uint16_t>(image + offset, nearest_half(dtype, array(i)));
  });
  device_.upload(data_, image_.data(), image_.size());
}

void Block::store(const Bytes& bytes) {
  std::copy(bytes.begin(), bytes.end(), image_.begin() + origin_);
  device_.upload(data_, image_.data(), image_.size());
}

Bytes Block::download() const {
  Bytes now(image_.size());
  device_.download(now.data(), data_, now.size());
  return now;
}

Bytes Block::load_bytes() const {
  const Bytes now = download();
  return {now.begin() + origin_, now.begin() + origin_ + shape_[0]};
}

Array Block::load() const {
  const Bytes now = download();
  Array array = filled(shape_, 0, tensor_.dtype);
  for_each_element([&, dtype = tensor_.dtype](int64_t i, int64_t offset) {
    const uint8_t* item = &now[offset];
    if (dtype == NOPS_UINT8) {
      array(i) = *item;
    } else if (dtype == NOPS_FLOAT16 || dtype == NOPS_BFLOAT16) {
      array(i) = half_value(dtype, get<uint16_t>(item));
    } else if (get<uint32_t>(item) != kPoison) {
      array(i) = dtype == NOPS_FLOAT32 ? static_cast<double>(get<float>(item))
                                       : static_cast<double>(get<int32_t>(item));
    } else {
      throw std::runtime_error("holds poison at " + position(shape_, i) +
                               ": not written, or computed from memory that was not");
    }
  });
  return array;
}

bool Block::matches(int64_t first, int64_t end) const {
  if (tensor_.memory == NOPS_MEMORY_HOST) {
    return std::memcmp(data_ + first, image_.data() + first, end - first) == 0;
  }
  Bytes now(end - first + 1);
  device_.download(now.data(), data_ + first, end - first);
  return std::memcmp(now.data(), image_.data() + first, end - first) == 0;
}

bool Block::unchanged() const { return matches(0, std::ssize(image_)); }

bool Block::unchanged_around_elements() const {
  const int64_t item = item_bytes(tensor_.dtype);
  const int64_t own_bytes = element_count(shape_) * item;
  if (is_buffer_) {
    return matches(0, origin_) && matches(origin_ + own_bytes, std::ssize(image_));
  }
  Bytes now = download();
  for_each_element([&](int64_t, int64_t offset) {
    if (item == 4) std::memcpy(&now[offset], &image_[offset], 4);
    if (item == 2) now[offset + 1] = image_[offset + 1];
    now[offset] = image_[offset];
  });
  return now == image_;
}

}  // namespace nops::test
