// A graph's file as lines, fields and numbers. Nothing here depends on the locale.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>

#include "src/core/error.h"

namespace nops::builders {

// Messages stay short, and ASCII, whatever the file holds.
inline std::string in_quotes(std::string_view field) {
  constexpr size_t kMaxShown = 40;
  std::string text = "'";
  for (const unsigned char byte : field.substr(0, kMaxShown)) {
    if (byte >= ' ' && byte <= '~') {
      text += static_cast<char>(byte);
    } else {
      text += {'\\', 'x', "0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
  }
  return text + (field.size() > kMaxShown ? "...'" : "'");
}

// For the OpenFst commands that messages advise.
inline const char* acceptor_flag(bool acceptor) { return acceptor ? " --acceptor" : ""; }

// The text without a byte order mark. Refuses the binary forms that graphs come in.
inline std::string_view plain_text(std::string_view bytes, bool acceptor) {
  constexpr std::string_view kFstMagic = "\xd6\xfd\xb2\x7e";
  if (bytes.starts_with(kFstMagic)) {
    fail(NOPS_ERROR_PARSE, "line 1: this is a binary .fst file; turn it into text with `fstprint",
         acceptor_flag(acceptor), " --numeric`");
  }
  const size_t key_end = bytes.find_first_of(" \n");
  if (key_end != bytes.npos && bytes.substr(key_end + 1).starts_with(kFstMagic)) {
    fail(NOPS_ERROR_PARSE, "line 1: this is a binary Kaldi archive, with the key ",
         in_quotes(bytes.substr(0, key_end)),
         "; turn it into text with `fstcopy ark:- ark,t:-`, or with lattice-copy if it holds "
         "lattices");
  }
  if (bytes.starts_with("\x1f\x8b")) {
    fail(NOPS_ERROR_PARSE, "line 1: this is a binary file, compressed by gzip; unpack it first");
  }
  return bytes.starts_with("\xef\xbb\xbf") ? bytes.substr(3) : bytes;
}

// Reads all of `field`. Unlike std::from_chars, it takes a plus sign.
template <class Number>
std::errc parse(std::string_view field, Number& value) {
  if (field.starts_with('+') && !field.starts_with("+-")) field.remove_prefix(1);
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), value);
  return end == field.data() + field.size() ? error : std::errc::invalid_argument;
}

inline bool is_real(std::string_view field) {
  double value = 0;
  return parse(field, value) == std::errc{};
}

// Removes the first line from `text`, with its line ending of any kind.
inline std::string_view take_line(std::string_view& text) {
  const auto is_break = [](char c) { return c == '\n' || c == '\r'; };
  const std::string_view line(text.begin(), std::find_if(text.begin(), text.end(), is_break));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
  return line;
}

using Fields = std::array<std::string_view, 5>;

// Returns the count of all fields, of which it keeps the first five.
inline size_t split(std::string_view line, Fields& fields) {
  constexpr std::string_view kSpaces = " \t\f\v";
  size_t count = 0;
  for (size_t at = line.find_first_not_of(kSpaces); at != line.npos; ++count) {
    const size_t end = line.find_first_of(kSpaces, at);
    if (count < fields.size()) fields[count] = line.substr(at, end - at);
    at = line.find_first_not_of(kSpaces, end);
  }
  return count;
}

}  // namespace nops::builders
