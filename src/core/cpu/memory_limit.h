// What `ulimit -v` and `ulimit -d` leave room for. A host may set them at any time.
#pragma once

#include <cstdint>

namespace nops::cpu {

bool memory_is_limited();

// The largest team, up to `threads`, whose workers take at most half of the free room.
int32_t threads_with_room(int32_t threads, bool workers_allocate);

}  // namespace nops::cpu
