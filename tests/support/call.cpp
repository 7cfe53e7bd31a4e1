#include "tests/support/call.h"

#include <stdexcept>

namespace nops::test {
namespace {

Context context_for(const Backend& backend, const Setup& setup) {
  nops_context_options options = backend.options;
  options.checked = setup.checked ? 1 : 0;
  return make_context(options);
}

}  // namespace

Setup Setup::random(Random& random) {
  Setup setup;
  if (random.chance(0.6)) setup.layout_seed = random.bits();
  setup.scratch_share = random.pick({0, 0, 1, 4, 10, 10}) / 10.0;
  if (random.chance(0.25)) setup.buffer_fill = 0xff7fffff;  // the lowest float, a negative int32
  return setup;
}

Call::Call(std::string operation, const Backend& backend, const Setup& setup,
           std::shared_ptr<void> args)
    : operation_(std::move(operation)),
      origin_(operation_ + " on " + backend.name + (setup.layout_seed != 0 ? ", strided" : "")),
      setup_(setup),
      random_(setup.layout_seed),
      device_(backend.device),
      context_(context_for(backend, setup)),
      args_(std::move(args)) {}

Call::Call(Call&&) noexcept = default;
Call::~Call() = default;

bool Call::is_named_in(const std::string& message) const {
  const std::string name = message.substr(0, message.find(": "));
  return name == operation_ || (operation_.starts_with("lstm_") && name.starts_with("lstm") &&
                                name.ends_with(operation_.substr(4)));
}

Call::Argument& Call::argument(const std::string& name) {
  for (Argument& argument : arguments_) {
    if (argument.name == name) return argument;
  }
  throw std::logic_error(origin_ + " has no argument " + name);
}

Block& Call::add(const char* name, Role role, Strides rule, nops_tensor& field,
                 std::unique_ptr<Block> block) {
  field = block->tensor();
  arguments_.push_back({name, role, rule, &field, std::move(block)});
  return *arguments_.back().block;
}

void Call::input(const char* name, nops_tensor& field, const Array& array, Strides rule) {
  if (!array.present()) return;
  add(name, Role::kInput, rule, field,
      std::make_unique<Block>(*device_, array.dtype, array.shape, rule, layout()))
      .store(array);
}

void Call::output(const char* name, nops_tensor& field, const Shape& shape, Strides rule,
                  int32_t dtype) {
  if (setup_.omit.contains(name)) return;
  add(name, Role::kOutput, rule, field,
      std::make_unique<Block>(*device_, dtype, shape, rule, layout()));
}

void Call::input_buffer(const char* name, nops_tensor& field, const Bytes& bytes) {
  add(name, Role::kInputBuffer, Strides::kUnitLast, field,
      std::make_unique<Block>(*device_, bytes.size(), kPoison))
      .store(bytes);
}

void Call::output_buffer(const char* name, nops_tensor& field, int64_t bytes) {
  add(name, Role::kOutputBuffer, Strides::kUnitLast, field,
      std::make_unique<Block>(*device_, bytes, setup_.buffer_fill));
}

void Call::scratch(nops_tensor& field) {
  const nops_sizes asked = sizes();
  const auto range = static_cast<double>(asked.scratch_bytes - asked.min_scratch_bytes);
  if (range < 0) throw std::runtime_error(origin_ + " prefers less scratch than its minimum");
  int64_t bytes = asked.min_scratch_bytes + static_cast<int64_t>(setup_.scratch_share * range);
  if (setup_.scratch_bytes != 0) bytes = setup_.scratch_bytes;
  origin_ += ", scratch " + std::to_string(bytes) + " of " +
             std::to_string(asked.min_scratch_bytes) + ".." + std::to_string(asked.scratch_bytes);
  add("scratch", Role::kScratch, Strides::kUnitLast, field,
      std::make_unique<Block>(*device_, bytes, setup_.buffer_fill));
}

std::string Call::plan() {
  auto info = zeroed<nops_context_info>();
  require_ok(nops_context_describe(context(), &info));
  return info.last_plan;
}

nops_sizes Call::sizes() {
  nops_sizes sizes{};
  require_ok(query_with(context(), args(), &sizes));
  return sizes;
}

nops_status Call::run() {
  return device_->enqueue([this] { return run_with(context(), args()); });
}

Results Call::results() {
  Results results;
  results.origin = origin_;
  std::string name;
  try {
    require_ok(run());
    results.plan = plan();
    for (const Argument& argument : arguments_) {
      name = argument.name + " ";
      const Block& block = *argument.block;
      if (!argument.is_written()) {
        if (!block.unchanged()) throw std::runtime_error("is an input, and was written");
      } else if (!block.unchanged_around_elements()) {
        throw std::runtime_error("was written outside its elements");
      }
      if (argument.role == Role::kOutput) results.arrays[argument.name] = block.load();
      if (argument.role == Role::kOutputBuffer) results.buffer = block.load_bytes();
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(origin_ + ": " + name + error.what());
  }
  return results;
}

std::string Call::first_changed() const {
  for (const Argument& argument : arguments_) {
    if (argument.role != Role::kScratch && !argument.block->unchanged()) return argument.name;
  }
  return "";
}

}  // namespace nops::test
