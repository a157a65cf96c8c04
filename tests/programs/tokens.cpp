// The C++ side of test_token_files.py. Each argument is a file, a type or "none", and a vocabulary, between commas. For
// each this prints all the file's tokens, or the error.
#include <ATen/ATen.h>

#include <iostream>
#include <lockstep/data/token_file.hpp>
#include <lockstep/support/text.hpp>
#include <map>

namespace ls = lockstep;

int main(int argc, char** argv) {
  const std::map<std::string_view, std::optional<at::ScalarType>> types{
      {"none", std::nullopt},  {"uint8", at::kByte}, {"uint16", at::kUInt16},
      {"uint32", at::kUInt32}, {"int64", at::kLong}, {"float16", at::kHalf}};
  for (std::string_view rest : std::vector(argv + 1, argv + argc)) {
    try {
      const std::string_view path = ls::detail::take_until(rest, ',');
      ls::TokenFileOptions options{.context = 1, .type = types.at(ls::detail::take_until(rest, ','))};
      options.vocabulary = ls::detail::take_number(rest);
      options.context = ls::TokenFile(path, options).tokens() - 1;
      const auto [inputs, targets] = ls::TokenFile(path, options).batch({0});
      std::cout << inputs[0][0].item<std::int64_t>();
      for (std::int64_t i = 0; i < options.context; ++i) std::cout << ' ' << targets.const_data_ptr<std::int64_t>()[i];
      std::cout << "\n=====\n";
    } catch (const ls::Error& error) {
      std::cout << error.what() << "\n=====\n";
    }
  }
}
