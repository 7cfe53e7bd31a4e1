// A group of a team's threads that shares one job, where the team has more threads than jobs. Its
// first member leads: it runs the job, and calls the others in for loops that are worth dividing.
#pragma once

#include "kernels/core/cpu/team.h"

namespace nops::cpu {

class Group {
 public:
  struct alignas(64) Task {
    void (*run)(const void* body, const Group&) = nullptr;
    const void* body = nullptr;
  };

  // One thread alone.
  Group() = default;
  // Divides a team into at most `groups` of equal size. `tasks` has kMaxGroups entries.
  Group(const Team& team, int32_t groups, Task* tasks)
      : count(std::min(groups, team.size)),
        size(count > kMaxGroups ? 1 : team.size / count),
        index(team.rank / size),
        member_(team.rank % size),
        team_(&team),
        tasks_(tasks) {}

  int32_t count = 1;
  int32_t size = 1;
  int32_t index = 0;  // `count` or more for a thread that is left over

  // Runs `job` on the leader, while the others wait for its calls of `together`.
  template <class Job>
  void lead(const Job& job) const {
    if (index >= count) return;
    if (member_ == 0) {
      job();
      if (size > 1) hand_out({});
      return;
    }
    for (wait(); tasks_[index].run != nullptr; wait()) {
      tasks_[index].run(tasks_[index].body, *this);
      wait();
    }
  }

  // For the leader: calls body(group) on each member, and returns when all have finished.
  template <class Body>
  void together(const Body& body) const {
    if (size == 1) return body(*this);
    hand_out(
        {[](const void* given, const Group& group) { (*static_cast<const Body*>(given))(group); },
         &body});
    body(*this);
    wait();
  }

  [[nodiscard]] int32_t member() const { return member_; }
  void wait() const {
    if (size > 1) team_->wait_in_group(index, size);
  }
  [[nodiscard]] Range share(int64_t total) const {
    return size == 1 ? Range{0, total} : cpu::share(total, member_, size);
  }

 private:
  void hand_out(const Task& task) const {
    tasks_[index] = task;
    wait();
  }

  int32_t member_ = 0;
  const Team* team_ = nullptr;
  Task* tasks_ = nullptr;
};

}  // namespace nops::cpu
