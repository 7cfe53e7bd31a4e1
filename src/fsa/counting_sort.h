// Sorting and renumbering in linear time, in memory that the caller provides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

namespace nops {

// Writes item(0), ..., item(count - 1) to `sorted` in stable order of key(item), which lies in
// 0..keys-1. begin[k], for k in 0..keys, is where key k starts.
template <class Item, class Key>
void counting_sort(int64_t count, int64_t keys, Item item, Key key, int32_t* sorted,
                   int32_t* begin) {
  // Runs of one key are the rule. Keeping the run's counter in a register spares each item a
  // round trip through memory.
  const auto for_each_run = [&](auto&& visit) {
    for (int64_t i = 0; i < count;) {
      const int32_t run_key = key(item(i));
      int32_t position = begin[run_key + 1];
      do {
        visit(position++, item(i));
      } while (++i < count && key(item(i)) == run_key);
      begin[run_key + 1] = position;
    }
  };
  std::fill_n(begin, keys + 1, 0);
  for_each_run([](int32_t /*position*/, int32_t /*value*/) {});
  std::exclusive_scan(begin + 1, begin + keys + 1, begin + 1, 0);
  for_each_run([&](int32_t position, int32_t value) { sorted[position] = value; });
}

// Replaces non-negative values by their ranks among the distinct ones, which it writes to
// `distinct` in ascending order, and counts. `distinct` and `table` are as long as `values`.
inline int32_t rank_densely(std::span<int32_t> values, int32_t* distinct, int32_t* table) {
  if (values.empty()) return 0;
  int32_t lowest = values[0];
  int32_t highest = values[0];
  for (const int32_t value : values) {
    lowest = std::min(lowest, value);
    highest = std::max(highest, value);
  }
  const int64_t range = int64_t{highest} - lowest + 1;
  if (range > std::ssize(values)) {
    int32_t* end = std::copy(values.begin(), values.end(), distinct);
    std::sort(distinct, end);
    end = std::unique(distinct, end);
    for (int32_t& value : values) {
      value = static_cast<int32_t>(std::lower_bound(distinct, end, value) - distinct);
    }
    return static_cast<int32_t>(end - distinct);
  }
  std::fill_n(table, range, 0);
  for (const int32_t value : values) table[value - lowest] = 1;
  int32_t count = 0;
  for (int32_t i = 0; i < range; ++i) {
    if (table[i] == 0) continue;
    distinct[count] = lowest + i;
    table[i] = count++;
  }
  for (int32_t& value : values) value = table[value - lowest];
  return count;
}

}  // namespace nops
