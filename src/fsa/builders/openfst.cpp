// The reader of OpenFst's text format. Nothing in it depends on the locale.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <string_view>
#include <unordered_map>

#include "src/core/error.h"
#include "src/fsa/builders/plan.h"

namespace nops::builders {
namespace {

using namespace std::string_view_literals;
using Args = nops_read_fsa_args;

constexpr Argument kTable[] = {
    {NOPS_FIELD(Args, text), NOPS_UINT8, "?", {Use::kIn}, Layout::kDenseRows},
};

// Messages stay short, and ASCII, whatever the file holds.
std::string in_quotes(std::string_view field) {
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
const char* acceptor_flag(bool acceptor) { return acceptor ? " --acceptor" : ""; }

// The text without a byte order mark. UTF-16, which Windows shells write, is narrowed into `copy`.
std::string_view plain_text(std::string_view bytes, std::string& copy, bool acceptor) {
  constexpr auto kFstMagic = "\xd6\xfd\xb2\x7e"sv;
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
  if (bytes.starts_with("\xef\xbb\xbf")) return bytes.substr(3);
  const bool little_endian = bytes.starts_with("\xff\xfe");
  if (!little_endian && !bytes.starts_with("\xfe\xff")) return bytes;
  for (size_t i = 2; i < bytes.size(); i += 2) {
    const bool narrow = i + 1 < bytes.size() && bytes[little_endian ? i + 1 : i] == 0;
    copy += narrow ? bytes[little_endian ? i : i + 1] : '?';
  }
  return copy;
}

// Reads all of `field`. Unlike std::from_chars, it takes a plus sign.
template <class Number>
std::errc parse(std::string_view field, Number& value) {
  if (field.starts_with('+') && !field.starts_with("+-")) field.remove_prefix(1);
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), value);
  return end == field.data() + field.size() ? error : std::errc::invalid_argument;
}

bool is_real(std::string_view field) {
  double value = 0;
  return parse(field, value) == std::errc{};
}

// Removes the first line from `text`, with its line ending of any kind.
std::string_view take_line(std::string_view& text) {
  const auto is_break = [](char c) { return c == '\n' || c == '\r'; };
  const std::string_view line(text.begin(), std::find_if(text.begin(), text.end(), is_break));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
  return line;
}

using Fields = std::array<std::string_view, 5>;

// Returns the count of all fields, of which it keeps the first five.
size_t split(std::string_view line, Fields& fields) {
  constexpr auto kSpaces = " \t\f\v"sv;
  size_t count = 0;
  for (size_t at = line.find_first_not_of(kSpaces); at != line.npos; ++count) {
    const size_t end = line.find_first_of(kSpaces, at);
    if (count < fields.size()) fields[count] = line.substr(at, end - at);
    at = line.find_first_not_of(kSpaces, end);
  }
  return count;
}

// k2's text fails on some earlier line, whose advice would be wrong for it.
void refuse_if_k2(std::string_view text) {
  for (int64_t line = 1; !text.empty(); ++line) {
    Fields fields;
    if (split(take_line(text), fields) < 3 || fields[2] != "-1") continue;
    fail(NOPS_ERROR_PARSE, "line ", line,
         ": the label -1 ends a path in k2's text, whose weights are scores and whose labels start",
         " at 0. If each edge's line ends in its score, turn it into OpenFst's with `awk 'NF > 2",
         " {printf \"%s %s %d %.9g\\n\", $1, $2, $3 + 1, (NF > 3 ? -$NF : 0)} NF == 1 {print $1 + "
         "0}'`,",
         " and read that with acceptor set and the label offset 1");
  }
}

class Reader {
 public:
  Reader(const Args& args, Plan& plan, std::string_view text)
      : acceptor_(args.acceptor != 0),
        label_offset_(args.has_label_offset != 0 ? args.label_offset : 1),
        hint_(args.has_label_offset != 0 ? "" : " and has_label_offset to 1"),
        plan_(plan),
        text_(text) {}

  OwnedLists read() {
    for (std::string_view rest = text_; !rest.empty();) {
      ++line_;
      read_line(take_line(rest));
    }
    if (!lone_first_field_.empty() && is_archive()) refuse_key();
    if (lists_.finals.empty()) {
      line_ = std::max<int64_t>(line_, 1);
      refuse(lists_.sequences.empty() ? "the text is empty, so it has no final state"
                                      : "the text ends with no final state",
             "; a line `state [weight]` makes one");
    }
    lists_.sequences[0].end = OwnedLists::end_state(lists_.finals);
    return std::move(lists_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    refuse_if_k2(text_);
    // Advice on a later line would lead astray while a key is still there.
    const bool may_have_key = !lone_first_field_.empty() && line_ != first_line_;
    fail(NOPS_ERROR_PARSE, "line ", line_, ": ", parts...,
         may_have_key ? concat(". But if the first line, ", in_quotes(lone_first_field_),
                               ", is the key of a Kaldi archive, keep one automaton and remove its "
                               "key before using OpenFst's tools")
                      : "");
  }

  // A Kaldi archive's numeric key reads as a start state that is final. Kaldi writes a space after
  // the key and a blank line after the automaton. Without those, the key shows by being a start
  // that leads nowhere, or that the first edge cannot follow.
  [[nodiscard]] bool is_archive() const {
    const auto& edges = lists_.edges;
    if (edges.empty()) return false;
    for (const std::string end : {"\n", "\r\n"}) {
      if (text_.starts_with(concat(lone_first_field_, " ", end)) && text_.ends_with(end + end))
        return true;
    }
    const int32_t start = lists_.sequences[0].start;
    const int32_t first = edges[0].from;
    const auto leaves_start = [&](const auto& edge) { return edge.from == start; };
    const auto enters_first = [&](const auto& edge) {
      return edge.to == first && edge.from != first;
    };
    return first != start &&
           (std::ranges::none_of(edges, leaves_start) || std::ranges::none_of(edges, enters_first));
  }

  [[noreturn]] void refuse_key() {
    line_ = first_line_;
    refuse(in_quotes(lone_first_field_),
           " looks like the key of a Kaldi archive, or a title. Remove this line, and keep one",
           " automaton in each file. The first line names the start state; to make that final, put",
           " the weight 0 after it");
  }

  void read_line(std::string_view line) {
    if (line.find('\0') != line.npos) refuse("a zero byte: this is a binary file, not text");
    Fields fields;
    const size_t count = split(line, fields);
    if (count == 0) return;
    if (lists_.sequences.empty() && count == 1) {
      lone_first_field_ = fields[0];
      first_line_ = line_;
      int32_t number = 0;
      const bool has_own_advice = has_other_separator(fields[0]) || fields[0].starts_with('#');
      if (parse(fields[0], number) != std::errc{} && !has_own_advice) refuse_key();
    }

    const int32_t state = index("state", fields[0]);
    if (lists_.sequences.empty()) lists_.sequences.push_back({state, state});
    if (count <= 2) {
      add_final(state, count == 2 ? weight(fields[1]) : 0);
      return;
    }

    const size_t required = acceptor_ ? 3 : 4;
    if (count != required && count != required + 1) refuse_field_count(count);
    const int32_t to = index("state", fields[1]);
    const int32_t input = label(fields[2]);
    if (!acceptor_) check_output(fields[3], count);
    const float cost = count > required ? weight(fields[required]) : 0;
    plan_.count_edges(1);
    lists_.edges.push_back({state, to, input, 0, cost});
  }

  [[noreturn]] void refuse_field_count(size_t count) const {
    refuse("it has ", count, " fields, but an edge is `from to ",
           acceptor_ ? "label" : "input output", " [weight]`",
           count == 3   ? "; if the file is an acceptor, set acceptor"
           : count == 5 ? "; if the file has output labels, do not set acceptor"
                        : "");
  }

  // The output label is dropped, but one that is no index shows that the file is misread.
  void check_output(std::string_view field, size_t count) const {
    if (count == 4 && std::ranges::count(field, ',') == 2) (void)weight(field);
    int32_t value = 0;
    if (count == 4 && (parse(field, value) != std::errc{} || value < 0) && is_real(field)) {
      refuse("the output label ", in_quotes(field),
             " looks like a weight; if the file is an acceptor, set acceptor");
    }
    (void)index("output label", field);
  }

  [[nodiscard]] int32_t index(const char* meaning, std::string_view field) const {
    int32_t value = 0;
    const std::errc error = parse(field, value);
    if (error == std::errc{} && value >= 0) return value;
    const std::string subject = concat("the ", meaning, " ", in_quotes(field));
    if (error != std::errc::invalid_argument) refuse(subject, " is outside 0..", INT32_MAX);
    if (is_real(field)) refuse(subject, " is not written as a whole number");
    if (has_other_separator(field)) {
      refuse(subject, " is not a number; fields are separated by spaces or tabs, and a number has",
             " no decimal comma");
    }
    if (meaning == "state"sv) {
      refuse(subject, " is not a number; remove comments and headings, which the format lacks, and",
             " put numbers in place of the states' symbols");
    }
    refuse(subject,
           " is not a number; if it is a symbol, put numbers in its place with `fstcompile",
           acceptor_ ? " --acceptor --isymbols=FILE" : " --isymbols=FILE --osymbols=FILE",
           " | fstprint", acceptor_flag(acceptor_), "`");
  }

  // "0,1,2" or "0;1;2", as spreadsheets save it, or a no-break space after a number.
  static bool has_other_separator(std::string_view field) {
    return field[0] >= '0' && field[0] <= '9' && field.find_first_of(",;|\xa0") != field.npos;
  }

  [[nodiscard]] int32_t label(std::string_view field) const {
    const int64_t input = index(acceptor_ ? "label" : "input label", field);
    if (input == 0 && label_offset_ > 0) {
      // fstrmepsilon removes only edges whose output is epsilon too, and adds up in the arc type.
      const char* flag = acceptor_flag(acceptor_);
      refuse("the input label 0 is epsilon, below the label offset ", label_offset_,
             ". If 0 is a real label, set label_offset to 0", hint_,
             ". Otherwise remove the epsilons, since every edge consumes a frame: `fstcompile",
             flag, " --arc_type=log64 | fstproject | fstrmepsilon --delta=1e-12 | fstprint", flag,
             "` keeps the sum over paths. For viterbi leave out --arc_type=log64, which keeps the "
             "best path");
    }
    if (input < label_offset_) {
      refuse("the input label ", input, " is below the label offset ", label_offset_);
    }
    if (input - label_offset_ > INT32_MAX) {
      refuse("the input label ", input, " minus the label offset ", label_offset_, " is above ",
             INT32_MAX);
    }
    return static_cast<int32_t>(input - label_offset_);
  }

  [[nodiscard]] float weight(std::string_view field) const {
    // Halfway from the largest float to the next power of two: from here it rounds to infinity.
    constexpr double kOverflow = 0x1.ffffffp127;
    double value = 0;
    const std::errc error = parse(field, value);
    if (error == std::errc{} && value > -kOverflow) {
      return value < kOverflow ? static_cast<float>(value) : std::numeric_limits<float>::infinity();
    }
    const std::string subject = "the weight " + in_quotes(field);
    if (error == std::errc{}) refuse(subject, " is NaN or -inf; a weight is finite or Infinity");
    if (error != std::errc::invalid_argument) refuse(subject, " has an exponent out of range");
    const auto commas = std::ranges::count(field, ',');
    if (commas == 1) {
      refuse(subject,
             " has a comma. If that is a decimal comma, write a point. If these are the graph",
             " cost and the acoustic cost of a Kaldi lattice, write their sum, or the graph cost",
             " alone where the scores replace the other");
    }
    if (commas == 2) {
      refuse(subject,
             " has commas, as in a compact Kaldi lattice, whose edges span several frames;",
             " expand the archive, with its keys, by `lattice-copy --write-compact=false ark:- "
             "ark,t:-`");
    }
    refuse(subject, " is not a number");
  }

  void add_final(int32_t state, float cost) {
    const auto [found, is_new] = final_positions_.emplace(state, lists_.finals.size());
    if (is_new) lists_.finals.emplace_back();
    lists_.finals[found->second] = {state, cost};
  }

  bool acceptor_;
  int64_t label_offset_;
  const char* hint_;
  Plan& plan_;
  std::string_view text_;
  std::string_view lone_first_field_;  // of a first line that has no other
  int64_t first_line_ = 0;
  int64_t line_ = 0;
  OwnedLists lists_;
  std::unordered_map<int32_t, size_t> final_positions_;
};

}  // namespace

Plan make_plan(Args& args) {
  Plan plan;
  check_reserved(args.reserved);
  if (args.has_label_offset == 0 && args.label_offset != 0) {
    fail(NOPS_ERROR_VALUE, "label_offset is ", args.label_offset,
         ", but has_label_offset is not set");
  }
  plan.check_inputs(kTable, &args);
  const std::string_view bytes(static_cast<const char*>(args.text.data), args.text.shape[0]);
  std::string narrowed;
  OwnedLists lists = Reader(args, plan, plain_text(bytes, narrowed, args.acceptor != 0)).read();
  plan.counts.sequences = 1;
  plan.counts.finals = std::ssize(lists.finals);
  plan.counts.has_finals = 1;
  plan.write = std::bind_front(&OwnedLists::write, std::move(lists));
  return plan;
}

}  // namespace nops::builders
