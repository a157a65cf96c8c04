// Reads a pickle as data. A class is only a name and a call is only a record of one: nothing is looked up or run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/support/text.hpp"
#include "lockstep/weights/stored.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The opcodes of protocols 2 to 5, named as in Python's pickletools, less those for out-of-band buffers.
// clang-format off
enum class Opcode : std::uint8_t {
  proto = 0x80, frame = 0x95, stop = '.', mark = '(', pop = '0', pop_mark = '1',
  none = 'N', newtrue = 0x88, newfalse = 0x89, binfloat = 'G',
  binint = 'J', binint1 = 'K', binint2 = 'M', long1 = 0x8a, long4 = 0x8b, int_text = 'I',
  short_binunicode = 0x8c, binunicode = 'X', binunicode8 = 0x8d, short_binstring = 'U', binstring = 'T',
  short_binbytes = 'C', binbytes = 'B', binbytes8 = 0x8e, bytearray8 = 0x96,
  empty_tuple = ')', tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87, tuple = 't',
  empty_list = ']', append = 'a', appends = 'e', empty_set = 0x8f, additems = 0x90, frozenset = 0x91,
  empty_dict = '}', setitem = 's', setitems = 'u',
  global = 'c', stack_global = 0x93, reduce = 'R', newobj = 0x81, newobj_ex = 0x92, build = 'b', binpersid = 'Q',
  binput = 'q', long_binput = 'r', memoize = 0x94, binget = 'h', long_binget = 'j',
};
// clang-format on

/// Values refer to each other by index, so a value used many times is stored once, and nothing here recurses.
class Pickle {
 public:
  using Id = std::size_t;
  enum class Kind : std::uint8_t { other, integer, string, sequence, dict, global, call, persistent };

  struct Value {
    Kind kind = Kind::other;
    Id head = 0, tail = 0;  // A global's module and name, a call's callee and arguments, or a persistent id.
    std::int64_t integer = 0;
    std::string_view string = {};
    std::vector<Id> items = {};  // Keys and values by turns, in a dict or in a call such as OrderedDict().
  };

  /// Consumes one pickle. Its strings point into the cursor's bytes.
  explicit Pickle(Cursor& in) {
    while (true) {
      check_limit(++steps_, max_pickle_steps, "pickle instructions; save the state dict in a file of its own");
      const auto opcode = static_cast<Opcode>(in.number(1));
      if (opcode == Opcode::stop) break;
      execute(opcode, in);
    }
    root_ = pop();
  }

  const Value& root() const { return values_[root_]; }
  const Value& operator[](Id id) const { return values_[id]; }
  const std::vector<Value>& values() const { return values_; }

 private:
  void execute(Opcode opcode, Cursor& in) {
    using enum Opcode;
    // clang-format off
    switch (opcode) {
      case proto: in.take(1); return;
      case frame: in.take(8); return;
      case mark: return marks_.push_back(stack_.size());
      case pop: case build: this->pop(); return;  // An object's state is of no use without its class.
      case pop_mark: return stack_.resize(last_mark());

      case none: return push({});
      case binfloat: in.take(8); return push({});
      case newtrue: case newfalse: return push({.kind = Kind::integer, .integer = opcode == newtrue ? 1 : 0});
      case binint1: return push({.kind = Kind::integer, .integer = static_cast<std::int64_t>(in.number(1))});
      case binint2: return push({.kind = Kind::integer, .integer = static_cast<std::int64_t>(in.number(2))});
      case binint: return push_signed(in.take(4));
      case long1: return push_signed(in.take(in.number(1)));
      case long4: return push_signed(in.take(in.number(4)));
      case int_text: return push_decimal(in.line());  // Python 2 writes an int of over 32 bits so.
      case short_binunicode: case short_binstring: case short_binbytes: return push_string(in.take(in.number(1)));
      case binunicode: case binstring: case binbytes: return push_string(in.take(in.number(4)));
      case binunicode8: case binbytes8: case bytearray8: return push_string(in.take(in.number(8)));

      case empty_tuple: case empty_list: case empty_set: return push_sequence(stack_.size());
      case tuple1: return push_sequence(top(1));
      case tuple2: return push_sequence(top(2));
      case tuple3: return push_sequence(top(3));
      case tuple: case frozenset: return push_sequence(last_mark());
      case empty_dict: return push({.kind = Kind::dict});
      case append: return extend(top(1), false);
      case appends: case additems: return extend(last_mark(), false);
      case setitem: return extend(top(2), true);
      case setitems: return extend(last_mark(), true);

      case global: push_string(in.line()); push_string(in.line()); return push_pair(Kind::global);
      case stack_global: return push_pair(Kind::global);
      case newobj_ex: this->pop(); return push_pair(Kind::call);
      case newobj: return push_pair(Kind::call);
      case reduce: push_pair(Kind::call); return adopt_pairs(values_.back());
      case binpersid: return push({.kind = Kind::persistent, .head = this->pop()});

      case binput: return remember(in.number(1));
      case long_binput: return remember(in.number(4));
      case memoize: return remember(memo_.size());
      case binget: return recall(in.number(1));
      case long_binget: return recall(in.number(4));
      default: fail({"it is damaged, or pickled with a protocol other than 2 to 5: opcode ", static_cast<int>(opcode)});
    }
    // clang-format on
  }

  /// Where the topmost `count` values of the stack start.
  std::size_t top(std::size_t count) const {
    check_intact(stack_.size() >= count + (marks_.empty() ? 0 : marks_.back()), "its pickle lacks a value");
    return stack_.size() - count;
  }

  std::size_t last_mark() {
    check_intact(!marks_.empty(), "its pickle lacks a mark");
    const std::size_t start = marks_.back();
    marks_.pop_back();
    return start;
  }

  Id pop() {
    const Id id = stack_[top(1)];
    stack_.pop_back();
    return id;
  }

  void push(Value value) {
    stack_.push_back(values_.size());
    values_.push_back(std::move(value));
  }

  void push_string(std::string_view string) { push({.kind = Kind::string, .string = string}); }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > 8) return push({});  // A seed, perhaps, but no size.
    std::int64_t integer = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&integer, bytes.data(), bytes.size());
    push({.kind = Kind::integer, .integer = integer});
  }

  void push_decimal(std::string_view digits) {
    const auto integer = parse_number<std::int64_t>(digits);
    push({.kind = integer ? Kind::integer : Kind::other, .integer = integer.value_or(0)});
  }

  /// Python 3 makes an empty OrderedDict and fills it. Python 2 passes it a list of pairs.
  void adopt_pairs(Value& call) {
    const Value& callee = values_[call.head];
    const Value& arguments = values_[call.tail];
    if (callee.kind != Kind::global || values_[callee.tail].string != "OrderedDict" || arguments.items.empty()) return;
    for (const Id id : values_[arguments.items[0]].items) {
      check_limit(++steps_, max_pickle_steps, "pickle instructions");
      if (values_[id].kind != Kind::sequence || values_[id].items.size() != 2) continue;
      for (const Id half : values_[id].items) call.items.push_back(half);
    }
  }

  void push_pair(Kind kind) {
    const Id tail = pop();
    push({.kind = kind, .head = pop(), .tail = tail});
  }

  void push_sequence(std::size_t start) { push({.kind = Kind::sequence, .items = take_from(start)}); }

  std::vector<Id> take_from(std::size_t start) {
    std::vector<Id> taken(stack_.data() + start, stack_.data() + stack_.size());
    stack_.resize(start);
    return taken;
  }

  /// Moves the values from `start` on into the container below them.
  void extend(std::size_t start, bool pairs) {
    const std::vector<Id> added = take_from(start);
    Value& container = values_[stack_[top(1)]];
    if (container.kind == Kind::call && !pairs) return;  // A deque, say.
    const bool is_mapping = container.kind == Kind::dict || container.kind == Kind::call;
    check_intact(pairs ? is_mapping && added.size() % 2 == 0 : container.kind == Kind::sequence,
                 "its pickle fills a container wrongly");
    for (const Id id : added) container.items.push_back(id);
  }

  /// Picklers number their memo from 0 or 1 without gaps, so it cannot outgrow the file.
  void remember(std::size_t slot) {
    check_intact(slot <= memo_.size() + 1, "its pickle's memo has a gap");
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = stack_[top(1)];
  }

  void recall(std::size_t slot) {
    check_intact(slot < memo_.size(), "its pickle refers to a value that it lacks");
    stack_.push_back(memo_[slot]);
  }

  std::vector<Value> values_ = std::vector<Value>(1);  // Id 0 is no value.
  std::vector<Id> stack_, memo_;
  std::vector<std::size_t> marks_;
  Id root_ = 0;
  std::size_t steps_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
