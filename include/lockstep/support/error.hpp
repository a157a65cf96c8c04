// The library's exception, and the text of messages.
#pragma once

#include <c10/util/Exception.h>

#include <array>
#include <charconv>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include <c10/util/FunctionRef.h>
#include "lockstep/config.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

/// What lockstep throws. The message starts with "lockstep: " and names the cause.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& cause) : std::runtime_error("lockstep: " + cause) {}
};

namespace detail {

/// A piece of a message. A list of these, unlike a variadic template, is compiled once for all messages.
class Piece {
 public:
  Piece(const char* words) : words_(words) {}
  Piece(const std::string& words) : words_(words) {}
  Piece(std::string_view words) : words_(words) {}
  Piece(double number) : kind_(Kind::real), real_(number) {}
  Piece(std::integral auto number) : kind_(Kind::whole), whole_(static_cast<std::int64_t>(number)) {}

  void append_to(std::string& out) const {
    if (kind_ == Kind::words) {
      out += words_;
      return;
    }
    std::array<char, 32> digits{};
    char* const last = digits.data() + digits.size();
    out.append(digits.data(), kind_ == Kind::real ? std::to_chars(digits.data(), last, real_).ptr
                                                  : std::to_chars(digits.data(), last, whole_).ptr);
  }

 private:
  enum class Kind : std::uint8_t { words, real, whole };
  Kind kind_ = Kind::words;
  std::string_view words_;
  double real_ = 0;
  std::int64_t whole_ = 0;
};

/// Joins the pieces. Numbers take the shortest form that reads back exactly, whatever the locale.
[[gnu::noinline]] inline std::string text(std::initializer_list<Piece> pieces) {
  std::string out;
  for (const Piece& piece : pieces) piece.append_to(out);
  return out;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(std::initializer_list<Piece> pieces) {
  throw Error(text(pieces));
}

/// The message of the exception being handled, without our prefix or LibTorch's backtrace.
[[gnu::cold]] inline std::string current_cause() {
  try {
    throw;
  } catch (const Error& error) {
    return std::string(std::string_view(error.what()).substr(std::string_view("lockstep: ").size()));
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

/// Runs `work`, and puts `context` before the cause of whatever it throws.
inline void with_context(std::initializer_list<Piece> context, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    fail({text(context), ": ", current_cause()});
  }
}

}  // namespace detail
}}  // namespace lockstep::LOCKSTEP_ABI
