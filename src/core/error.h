// The exception that carries a refusal to the C boundary.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "nativeops/nativeops.h"

namespace nops {

class Error : public std::runtime_error {
 public:
  Error(nops_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] nops_status status() const { return status_; }

 private:
  nops_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// The boundary puts the operation's name in front of the message.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(nops_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

}  // namespace nops
