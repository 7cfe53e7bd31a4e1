// A thread runs until it ends or has to wait, and then hands over to the next one: of its own warp
// while there is one, else of another warp of its block. So each warp gets as far ahead of the
// others as the barriers let it, and a missing barrier shows in one order or its reverse.
//
// A thread takes a fiber when it starts, and one that ends passes its fiber on. A kernel without
// barriers therefore runs on a single stack.
#include "tests/emulator/grid.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/core/cuda/launch.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/fiber.h"
#include "tests/emulator/memory.h"

namespace emu {
namespace {

constexpr int kLanes = 32;
constexpr size_t kMostSharedBytes = size_t{256} * 1024;

// The fields are sets of lanes. A live lane is running, or in one of the three others, or at the
// grid's barrier.
struct Warp {
  uint32_t live = 0;
  uint32_t ready = 0;
  uint32_t at_barrier = 0;
  uint32_t in_exchange = 0;
};

struct Thread {
  Fiber* fiber = nullptr;
  uint3 index{};
  // The warp exchange that it is in.
  unsigned mask = 0;
  int source_lane = 0;
  int line = 0;
  uint64_t value = 0;
  WarpResult result{};
};

struct Block {
  uint3 index{};
  std::vector<Thread> threads;
  std::array<Warp, kLanes> warps;
  uint32_t ready_warps = 0;  // but for the running one
  int live = 0;
  int at_grid_barrier = 0;
  BarrierResult arrived{};
  BarrierResult released{};
  int barrier_line = 0;
  GuardedPages shared_pages{kMostSharedBytes};
  char* shared = nullptr;
};

uint3 unflatten(uint64_t i, dim3 shape) {
  return {static_cast<unsigned>(i % shape.x), static_cast<unsigned>(i / shape.x % shape.y),
          static_cast<unsigned>(i / shape.x / shape.y)};
}

class Scheduler {
 public:
  void run(const Launch& launch);
  BarrierResult block_barrier(bool vote, int line);
  WarpResult warp_exchange(unsigned mask, uint64_t value, int source_lane, int line);
  void grid_barrier();

  [[nodiscard]] bool running() const { return block_ != nullptr; }
  [[nodiscard]] int lane() const { return lane_; }
  [[nodiscard]] char* shared_memory() const { return block_->shared; }

 private:
  [[noreturn]] static void fiber_main();

  void run_cooperative(std::vector<uint64_t>& order);
  void arrange(std::vector<uint64_t>& order);
  Block& start_block(size_t slot, uint64_t number);
  void run_block(Block& block);
  int take_one(uint32_t& set);
  Thread* next_thread();
  Fiber& fiber_for(Thread* thread);
  void wait();
  void end_thread();
  void try_release_barrier();
  void try_release_exchange(int lane);

  Thread& thread(int lane) { return block_->threads[warp_ * kLanes + lane]; }
  Warp& warp() { return block_->warps[warp_]; }

  const Launch* launch_ = nullptr;
  Order order_ = Order::kForward;
  std::minstd_rand random_;
  Block* block_ = nullptr;
  int warp_ = 0;
  int lane_ = 0;

  Fiber host_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_fibers_;
  std::deque<Block> blocks_;
};

// Never destroyed: static objects elsewhere may wait for a stream at exit.
Scheduler& scheduler = *new Scheduler;

void Scheduler::run(const Launch& launch) {
  launch_ = &launch;
  gridDim = launch.grid;
  blockDim = launch.block;
  order_ = machine().order;
  // A new seed for every launch, so that the same call meets different orders.
  random_.seed(uint64_t{0x9e3779b97f4a7c15} * ++machine().seed >> 33);

  std::vector<uint64_t> order(uint64_t{gridDim.x} * gridDim.y * gridDim.z);
  if (launch.cooperative) return run_cooperative(order);
  arrange(order);
  for (const uint64_t number : order) run_block(start_block(0, number));
}

void Scheduler::run_cooperative(std::vector<uint64_t>& order) {
  for (size_t number = 0; number < order.size(); ++number) start_block(number, number);
  const size_t threads = order.size() * blocks_[0].threads.size();
  for (;;) {
    arrange(order);
    size_t waiting = 0;
    for (const uint64_t number : order) {
      Block& block = blocks_[number];
      for (int i = 0; i < kLanes; ++i) {
        block.warps[i].ready = block.warps[i].live;
        if (block.warps[i].live != 0) block.ready_warps |= 1U << i;
      }
      block.at_grid_barrier = 0;
      run_block(block);
      waiting += block.at_grid_barrier;
    }
    if (waiting == 0) return;
    ++counters().grid_barriers;
    if (waiting != threads) {
      fault("deadlock: only ", waiting, " of ", threads, " threads reached grid.sync()");
    }
  }
}

void Scheduler::arrange(std::vector<uint64_t>& order) {
  std::iota(order.begin(), order.end(), 0);
  if (order_ == Order::kReversed) std::reverse(order.begin(), order.end());
  if (order_ == Order::kSeeded) std::shuffle(order.begin(), order.end(), random_);
}

Block& Scheduler::start_block(size_t slot, uint64_t number) {
  if (slot == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[slot];
  block.index = unflatten(number, gridDim);
  block.live = static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
  block.at_grid_barrier = 0;
  block.shared = block.shared_pages.place(launch_->shared_bytes);
  block.threads.resize(block.live);
  uint3 index{};
  for (Thread& thread : block.threads) {
    thread.index = index;
    if (++index.x == blockDim.x) index = {0, index.y + 1, index.z};
    if (index.y == blockDim.y) index = {0, 0, index.z + 1};
  }
  for (int i = 0; i * kLanes < block.live; ++i) {
    const uint32_t lanes = ~0U >> std::max(0, (i + 1) * kLanes - block.live);
    block.warps[i] = {.live = lanes, .ready = lanes};
    block.ready_warps |= 1U << i;
  }
  return block;
}

// Until its threads have ended or wait for the grid.
void Scheduler::run_block(Block& block) {
  block_ = &block;
  blockIdx = block.index;
  warp_ = take_one(block.ready_warps);
  host_.switch_to(fiber_for(next_thread()));
  if (block.live != block.at_grid_barrier) {
    fault("deadlock: of ", block.live, " threads, ", block.arrived.threads,
          " wait in __syncthreads(), ", block.at_grid_barrier,
          " in grid.sync() and the rest for their warp");
  }
  block_ = nullptr;
}

int Scheduler::take_one(uint32_t& set) {
  int member = std::countr_zero(set);
  if (order_ == Order::kReversed) member = kLanes - 1 - std::countl_zero(set);
  if (order_ == Order::kSeeded) {
    const int first = static_cast<int>(random_() >> 8) % kLanes;
    member = (first + std::countr_zero(std::rotr(set, first))) % kLanes;
  }
  set &= ~(1U << member);
  return member;
}

// Null when none of the block can run.
Thread* Scheduler::next_thread() {
  if (warp().ready == 0) {
    if (block_->ready_warps == 0) return nullptr;
    warp_ = take_one(block_->ready_warps);
  }
  lane_ = take_one(warp().ready);
  Thread& next = thread(lane_);
  threadIdx = next.index;
  return &next;
}

Fiber& Scheduler::fiber_for(Thread* thread) {
  if (thread == nullptr) return host_;
  if (thread->fiber == nullptr) {
    if (idle_fibers_.empty()) idle_fibers_.push_back(&fibers_.emplace_back(&fiber_main));
    thread->fiber = idle_fibers_.back();
    idle_fibers_.pop_back();
  }
  return *thread->fiber;
}

void Scheduler::wait() {
  Fiber& self = *thread(lane_).fiber;
  try_release_barrier();
  Fiber& next = fiber_for(next_thread());
  if (&next != &self) self.switch_to(next);
}

void Scheduler::fiber_main() {
  for (;;) {
    scheduler.launch_->thread_body();
    scheduler.end_thread();
  }
}

// Returns when the fiber has a new thread. As on a GPU, nobody waits for a thread that has ended.
void Scheduler::end_thread() {
  Fiber& self = *std::exchange(thread(lane_).fiber, nullptr);
  warp().live &= ~(1U << lane_);
  --block_->live;
  for (uint32_t lanes = warp().in_exchange; lanes != 0; lanes &= (lanes - 1) & warp().in_exchange) {
    try_release_exchange(std::countr_zero(lanes));
  }
  try_release_barrier();
  Thread* next = next_thread();
  if (next != nullptr && next->fiber == nullptr) {
    next->fiber = &self;
    return;
  }
  idle_fibers_.push_back(&self);
  self.switch_to(fiber_for(next));
}

BarrierResult Scheduler::block_barrier(bool vote, int line) {
  Block& block = *block_;
  if (block.arrived.threads != 0 && block.barrier_line != line) {
    fault("deadlock: threads wait in different __syncthreads(), on lines ", block.barrier_line,
          " and ", line);
  }
  block.barrier_line = line;
  ++block.arrived.threads;
  block.arrived.votes += static_cast<int>(vote);
  warp().at_barrier |= 1U << lane_;
  wait();
  return block.released;
}

void Scheduler::try_release_barrier() {
  Block& block = *block_;
  if (block.arrived.threads != block.live || block.live == 0) return;
  block.released = std::exchange(block.arrived, {});
  for (size_t i = 0; i * kLanes < block.threads.size(); ++i) {
    block.warps[i].ready = std::exchange(block.warps[i].at_barrier, 0);
    if (block.warps[i].ready != 0) block.ready_warps |= 1U << i;
  }
  warp_ = take_one(block.ready_warps);
}

WarpResult Scheduler::warp_exchange(unsigned mask, uint64_t value, int source_lane, int line) {
  if ((mask >> lane_ & 1U) == 0) fault("line ", line, ": a lane is missing from its own mask");
  Thread& self = thread(lane_);
  self.mask = mask;
  self.value = value;
  self.source_lane = source_lane;
  self.line = line;
  warp().in_exchange |= 1U << lane_;
  try_release_exchange(lane_);
  wait();
  return self.result;
}

void Scheduler::try_release_exchange(int lane) {
  const Thread& first = thread(lane);
  const uint32_t members = first.mask & warp().live;
  if ((warp().in_exchange & members) != members) return;
  unsigned ballot = 0;
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) {
    const int i = std::countr_zero(rest);
    // That lane is in an exchange of a smaller group, and comes here afterwards.
    if (thread(i).mask != first.mask) return;
    if (thread(i).line != first.line) {
      fault("lanes meet in different warp functions, on lines ", first.line, " and ",
            thread(i).line);
    }
    if (thread(i).value != 0) ballot |= 1U << i;
  }
  for (uint32_t rest = members; rest != 0; rest &= rest - 1) {
    Thread& member = thread(std::countr_zero(rest));
    const bool defined = (members >> member.source_lane & 1U) != 0;
    member.result = {defined ? thread(member.source_lane).value : kPoison * 0x100000001U, ballot};
  }
  warp().in_exchange &= ~members;
  warp().ready |= members;
}

void Scheduler::grid_barrier() {
  if (!launch_->cooperative) fault("grid.sync() in a launch that is not cooperative");
  ++block_->at_grid_barrier;
  wait();
}

}  // namespace

void run_grid(const Launch& launch) { scheduler.run(launch); }
bool kernel_is_running() { return scheduler.running(); }

std::string running_thread() {
  return nops::concat("block (", blockIdx.x, ", ", blockIdx.y, ", ", blockIdx.z, "), thread (",
                      threadIdx.x, ", ", threadIdx.y, ", ", threadIdx.z, ")");
}

BarrierResult block_barrier(bool vote, int line) { return scheduler.block_barrier(vote, line); }
WarpResult warp_exchange(unsigned mask, uint64_t value, int source_lane, int line) {
  return scheduler.warp_exchange(mask, value, source_lane, line);
}
void grid_barrier() { scheduler.grid_barrier(); }
int lane() { return scheduler.lane(); }

}  // namespace emu

char* nops::cuda::shared_memory() { return emu::scheduler.shared_memory(); }
