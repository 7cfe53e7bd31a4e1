#include "tests/support/expect.h"

#include <bit>
#include <cctype>
#include <cmath>
#include <iomanip>

#include "tests/support/catch.h"

namespace nops::test {
namespace {

bool same_bits(double a, double b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

template <class Agree>
void expect_elements(const Results& results, const std::string& name, const Array& expected,
                     const std::string& demand, Agree agree) {
  const Array& actual = results[name];
  int64_t first = 0;
  int64_t wrong = 0;
  if (actual.shape != expected.shape) {
    FAIL(results.origin << ": " << name << " has shape " << to_text(actual.shape) << ", expected "
                        << to_text(expected.shape));
  }
  for (int64_t i = actual.size(); i-- > 0;) {
    if (agree(actual(i), expected(i))) continue;
    first = i;
    ++wrong;
  }
  if (wrong == 0) {
    SUCCEED();
    return;
  }
  FAIL(results.origin << ":\n"
                      << name << position(actual.shape, first) << " is " << std::setprecision(9)
                      << actual(first) << ", expected " << expected(first) << " " << demand << "; "
                      << wrong << " elements of " << to_text(actual.shape) << " are wrong");
}

bool has_word(const std::string& text, const std::string& word) {
  const auto joins = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || !joins(text[at - 1]) || !joins(word.front())) &&
        (end == text.size() || !joins(text[end]) || !joins(word.back()))) {
      return true;
    }
  }
  return false;
}

}  // namespace

void expect_close(const Results& actual, const std::string& name, const Array& expected,
                  double absolute, double relative) {
  const std::string demand = "within " + std::to_string(absolute * 1e6) + "e-6";
  expect_elements(actual, name, expected, demand, [=](double value, double wanted) {
    if (!std::isfinite(wanted)) return same_bits(value, wanted);
    return std::abs(value - wanted) <= absolute + relative * std::abs(wanted);
  });
}

void expect_equal(const Results& actual, const std::string& name, const Array& expected) {
  expect_close(actual, name, expected, 0);
}

void expect_norm(const Results& actual, const std::string& name, const Array& expected,
                 double bound) {
  const Array& array = actual[name];
  REQUIRE(array.shape == expected.shape);
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < array.size(); ++i) {
    error += (array(i) - expected(i)) * (array(i) - expected(i));
    norm += expected(i) * expected(i);
  }
  const double relative_error = std::sqrt(error) / std::max(std::sqrt(norm), 1e-20);
  if (!(relative_error <= bound)) {
    FAIL(actual.origin << ":\n"
                       << name << " of shape " << to_text(array.shape) << " and norm "
                       << std::sqrt(norm) << " has a relative error of " << relative_error);
  }
}

void expect_same_bits(const Results& actual, const Results& expected,
                      const std::set<std::string>& except) {
  for (const auto& [name, array] : actual.arrays) {
    if (except.contains(name)) continue;
    expect_elements(actual, name, expected[name], "as in " + expected.origin, same_bits);
  }
}

int64_t planned(const Results& results, const std::string& key) {
  const size_t at = results.plan.find(' ' + key + '=');
  return at == std::string::npos ? -1 : std::stoll(results.plan.substr(at + key.size() + 2));
}

void expect_error(nops_status actual, nops_status expected, const Words& words) {
  const std::string message = actual == NOPS_OK ? "" : nops_last_error();
  INFO("message: " << message);
  CHECK(std::string(nops_status_name(actual)) == nops_status_name(expected));
  if (actual != expected) return;
  for (const std::string& word : words) {
    if (!has_word(message, word)) FAIL_CHECK("the message lacks \"" << word << "\"");
  }
}

void expect_refusal(Call& call, nops_status expected, const Words& words) {
  INFO(call.origin());
  const nops_status status = call.run();
  expect_error(status, expected, words);
  if (status == NOPS_OK) return;
  if (!call.is_named_in(nops_last_error())) FAIL_CHECK("no operation in " << nops_last_error());
  const std::string written = call.first_changed();
  if (!written.empty()) FAIL_CHECK("the refused call has written " << written);
}

Array finite_differences(Array& input, double step, const std::function<double()>& function) {
  Array derivatives = input;
  for (int64_t i = 0; i < input.size(); ++i) {
    const double middle = input(i);
    input(i) = middle + step;
    const double above = function();
    input(i) = middle - step;
    derivatives(i) = (above - function()) / (2 * step);
    input(i) = middle;
  }
  return derivatives;
}

}  // namespace nops::test
