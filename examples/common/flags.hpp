// A small command-line parser for the examples.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <iomanip>
#include <iostream>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace examples {

template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::ostringstream out;
  (out << ... << pieces);
  return out.str();
}

template <class... Pieces>
[[noreturn]] void fail(const Pieces&... pieces) {
  throw std::runtime_error(text(pieces...));
}

/// Each flag is bound to a variable, whose value at that moment is the default. `--name x` and `--name=x` both work.
class Flags {
 public:
  explicit Flags(std::string introduction) : introduction_(std::move(introduction)) {}

  void toggle(const std::string& name, bool& target, const std::string& help) {
    flags_.push_back({name, "", help, [&target](const std::string&) { target = true; }});
  }

  void string(const std::string& name, const std::string& value_name, std::string& target, const std::string& help) {
    flags_.push_back({name, value_name, target.empty() ? help : with_default(help, target),
                      [&target](const std::string& value) { target = value; }});
  }

  void choice(const std::string& name, std::string& target, const std::vector<std::string>& choices,
              const std::string& help) {
    std::string list;
    for (const std::string& choice : choices) list += (list.empty() ? "" : ", ") + choice;
    flags_.push_back({name, "NAME", with_default(help + ": " + list, target), [=, &target](const std::string& value) {
                        if (std::ranges::count(choices, value) == 0) fail(name, " takes ", list, ", not '", value, "'");
                        target = value;
                      }});
  }

  template <class Number>
  void number(const std::string& name, Number& target, std::type_identity_t<Number> least, const std::string& help) {
    constexpr bool whole = std::is_integral_v<Number>;
    flags_.push_back({name, whole ? "N" : "X", with_default(help, target), [=, &target](const std::string& value) {
                        const char* const last = value.data() + value.size();
                        const auto [end, error] = std::from_chars(value.data(), last, target);
                        const bool in_range = target >= least && target <= std::numeric_limits<Number>::max();
                        if (error != std::errc() || end != last || !in_range) {
                          fail(name, " takes a ", whole ? "whole " : "", "number from ", least, " up, not '", value,
                               "'");
                        }
                      }});
  }

  /// Lets the program take arguments that are not flags.
  void operands(std::vector<std::string>& target) { operands_ = &target; }

  /// Adds a paragraph to the end of the help.
  void note(const std::string& paragraph) { notes_ += "\n" + paragraph; }

  /// Returns false, having printed the help, if that was asked for.
  [[nodiscard]] bool parse(int argc, char** argv) const {
    for (int i = 1; i < argc; ++i) {
      const std::string argument = argv[i];
      if (argument == "--help" || argument == "-h") {
        print_help();
        return false;
      }
      if (operands_ != nullptr && !argument.starts_with('-')) {
        operands_->push_back(argument);
        continue;
      }
      const std::size_t equals = argument.find('=');
      const auto flag = std::ranges::find(flags_, argument.substr(0, equals), &Flag::name);
      if (flag == flags_.end()) fail("unknown argument '", argument, "'; --help lists the flags");
      if (flag->value_name.empty()) {
        if (equals != std::string::npos) fail(flag->name, " takes no value");
        flag->set("");
      } else if (equals != std::string::npos) {
        flag->set(argument.substr(equals + 1));
      } else {
        if (++i == argc) fail(flag->name, " needs a value");
        flag->set(argv[i]);
      }
    }
    return true;
  }

 private:
  struct Flag {
    std::string name;
    std::string value_name;
    std::string help;
    std::function<void(const std::string&)> set;
  };

  static std::string with_default(const std::string& help, const auto& value) { return text(help, " [", value, "]"); }

  void print_help() const {
    std::cout << introduction_ << "\n\n" << std::left;
    for (const Flag& flag : flags_) {
      std::cout << "  " << std::setw(20) << flag.name + " " + flag.value_name << flag.help << '\n';
    }
    std::cout << notes_;
  }

  std::string introduction_;
  std::string notes_;
  std::vector<Flag> flags_;
  std::vector<std::string>* operands_ = nullptr;
};

/// Runs a program's main part, turning an exception into one line and a failing status.
int report_errors(std::string_view program, const auto& main) noexcept {
  try {
    return main();
  } catch (const std::exception& error) {
    std::cerr << program << ": " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace examples
