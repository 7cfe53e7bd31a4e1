// Assertions on results. A failure ends the test case, and says where and by how much.
#pragma once

#include "tests/support/call.h"

namespace nops::test {

// |actual - expected| <= absolute + relative |expected| for every element. Infinities and NaN must
// be where they are expected.
void expect_close(const Results& actual, const std::string& name, const Array& expected,
                  double absolute, double relative = 0);
void expect_equal(const Results& actual, const std::string& name, const Array& expected);
// |actual - expected| / max(|expected|, 1e-20) <= bound, in 2-norms.
void expect_norm(const Results& actual, const std::string& name, const Array& expected,
                 double bound);
// For each array of `actual` that is not named in `except`. One NaN equals any other.
void expect_same_bits(const Results& actual, const Results& expected,
                      const std::set<std::string>& except = {});

// The number after `key=` in the results' plan, or -1.
int64_t planned(const Results& results, const std::string& key);

using Words = std::vector<std::string>;
// The status, and a message in which each of `words` stands as a whole word or number.
void expect_error(nops_status actual, nops_status expected, const Words& words);
// Runs the call: likewise, with the operation named too, and no argument has been written.
void expect_refusal(Call& call, nops_status expected, const Words& words);

// The derivative of `function` by each element of `input`, from central differences.
Array finite_differences(Array& input, double step, const std::function<double()>& function);

}  // namespace nops::test
