// Token files and the prefetcher.
#include <range/v3/view/generate_n.hpp>

#include "output.hpp"

namespace token_data {

inline std::string bytes_as(const Tensor& tokens, torch::Dtype type) {
  const Tensor typed = tokens.to(type);
  return {static_cast<const char*>(typed.const_data_ptr()), typed.nbytes()};
}

inline std::string llm_c_header(std::int64_t magic, std::int64_t version, std::int64_t tokens) {
  return bytes_as(torch::tensor({magic, version, tokens}), torch::kInt) + std::string(1012, '\0');
}

struct Files : SharedFolder {
  std::filesystem::path own() const { return path / ("tokens-" + std::to_string(rank())); }

  ls::TokenFile open(const std::string& content,
                     ls::TokenFileOptions options = {.context = 4, .type = torch::kUInt16}) const {
    std::ofstream(own(), std::ios::binary) << content;
    return {own(), options};
  }
};

inline std::int64_t resident_pages() {
  std::int64_t size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident;
}

struct Labelled {
  Tensor x;
  std::map<std::string, std::vector<Tensor>> more;
  auto tensors() { return std::tie(x, more); }
};

}  // namespace token_data

TEST_CASE("token files give inputs and targets, as nanoGPT and llm.c write them") {
  using namespace token_data;
  const Files files;
  const Tensor tokens = 50000 - 7 * torch::arange(102);
  const auto check = [](const ls::TokenFile& file, const Tensor& wanted) {
    CHECK(file.tokens() == 102);
    REQUIRE(file.samples() == 25);
    const auto [inputs, targets] = file.batch({24, 0});
    CHECK(inputs.equal(torch::stack({wanted.slice(0, 96, 100), wanted.slice(0, 0, 4)})));
    CHECK(targets.equal(torch::stack({wanted.slice(0, 97, 101), wanted.slice(0, 1, 5)})));
  };
  check(files.open(bytes_as(tokens, torch::kUInt16)), tokens);
  check(files.open(llm_c_header(20240520, 1, 102) + bytes_as(tokens, torch::kUInt16)), tokens);
  check(files.open(llm_c_header(20240801, 7, 102) + bytes_as(2 * tokens, torch::kUInt32), {.context = 4}), 2 * tokens);
  check(files.open(bytes_as(2 * tokens, torch::kInt), {.context = 4, .type = torch::kInt}), 2 * tokens);
  check(files.open(bytes_as(tokens % 26 + 'a', torch::kByte), {.context = 4, .type = torch::kByte}), tokens % 26 + 'a');

  const ls::TokenFile dense =
      files.open(bytes_as(tokens, torch::kUInt16), {.context = 4, .stride = 1, .type = torch::kUInt16});
  ls::Sampler order(world(), dense.samples(), {.batch_size = 8});
  Probe<> probe;
  const auto last_target = [](Pair&, const std::array<Tensor, 2>& batch) { return batch[1].select(1, 3); };
  CHECK(probe.trainer.predict(order, dense, last_target).equal(tokens.slice(0, 4)));
}

TEST_CASE("several token files give their samples in turn, and none that spans two") {
  using namespace token_data;
  const Files files, more;
  files.open(llm_c_header(20240520, 1, 11) + bytes_as(torch::arange(11), torch::kUInt16));
  more.open(llm_c_header(20240801, 7, 5) + bytes_as(torch::arange(70000, 70005), torch::kUInt32), {.context = 4});
  const ls::TokenFile both({files.own().c_str(), more.own().c_str()}, {.context = 4});
  CHECK(both.tokens() == 16);
  REQUIRE(both.samples() == 3);
  CHECK(both.batch({2, 1})[1].equal(torch::stack({torch::arange(70001, 70005), torch::arange(5, 9)})));
  CHECK_ERROR(ls::TokenFile({files.own(), more.own()}, {.context = 5}), more.own().string() + ": it has 5 tokens");
  CHECK_ERROR(ls::TokenFile(std::vector<std::filesystem::path>(), {.context = 4}), "the list is empty");
}

TEST_CASE("a token file of the wrong type or length is named") {
  using namespace token_data;
  const Files files;
  const Tensor tokens = 50000 - 7 * torch::arange(102);
  const std::string good = bytes_as(tokens, torch::kUInt16);
  CHECK_ERROR(files.open(good + "x"), files.own().string() + ": its 205 bytes are not a whole number of 16-bit tokens");
  CHECK_ERROR(files.open(llm_c_header(20240520, 1, 103) + good), "its header promises 103 tokens");
  CHECK_ERROR(files.open(llm_c_header(20240326, 3, 102) + good), "not that of tokens");
  CHECK_ERROR(files.open(good, {.context = 102, .type = torch::kUInt16}), "too few for a context of 102");
  CHECK_ERROR(files.open(""), "it has 0 tokens");
  CHECK_ERROR(files.open(good, {}), "context is 0");
  CHECK_ERROR(ls::TokenFile(files.path, {.context = 4}), "not a regular file");
  CHECK_ERROR(files.open(good, {.context = 4, .vocabulary = 50000, .type = torch::kUInt16}).batch({0}),
              "token 0 is 50000");

  const ls::TokenFile file = files.open(good);
  CHECK_ERROR(file.batch({25}), "no sample 25");
  std::filesystem::resize_file(files.own(), 100);
  CHECK_ERROR(file.batch({24}), "has become shorter");
}

TEST_CASE("a token file far larger than memory gives batches") {
  const token_data::Files files;
  std::ofstream(files.own()).close();
  std::filesystem::resize_file(files.own(), std::uintmax_t{1} << 39U);  // All a hole.
  const ls::TokenFile file(files.own(), {.context = 8, .stride = 1, .type = torch::kUInt16});
  ls::Sampler order(world(), file.samples(), {.batch_size = 2});
  CHECK(file.samples() == (std::int64_t{1} << 38) - 8);
  CHECK(order.batches(file)[1'000'000'000][1].equal(torch::zeros({2, 8}, torch::kLong)));

  // These lie on 4,000 pages, which a mapping would add to the process.
  std::vector<std::int64_t> samples;
  for (std::int64_t i = 0; i < 4000; ++i) samples.push_back(2048 * i);
  const std::int64_t before = token_data::resident_pages();
  file.batch(samples);
  CHECK(token_data::resident_pages() - before < 2000);
}

TEST_CASE("the prefetcher moves every tensor of a batch, and reads one batch ahead") {
  int made = 0;
  const auto make = [&] { return token_data::Labelled{torch::ones({++made}), {{"y", {torch::ones({1}), {}}}}}; };
  auto batches = ls::prefetch(ranges::views::generate_n(make, 3), torch::kMeta);
  static_assert(ranges::input_range<decltype(batches)>);
  CHECK(batches.size() == 3);
  int seen = 0;
  for (token_data::Labelled& batch : batches) {
    CHECK(batch.x.size(0) == ++seen);
    CHECK(made == std::min(seen + 1, 3));
    CHECK((batch.x.is_meta() && batch.more.at("y")[0].is_meta()));
  }
  CHECK(seen == 3);

  const std::vector<torch::data::Example<>> examples{{torch::ones({1}), torch::ones({2})}};
  auto moved = ls::prefetch(examples, torch::kMeta);
  CHECK((*moved.begin()).target.is_meta());
  CHECK(examples[0].target.is_cpu());
}

TEST_CASE("fit resumes in mid-epoch behind a prefetcher") {
  const SharedFolder folder;
  const Tensor x = torch::arange(21.0);
  const auto loss = [](Pair& pair, const std::array<Tensor, 1>& rows) {
    return (pair->w - rows[0]).square().mean() / 8;
  };
  const auto run = [&](std::int64_t steps) {
    Probe<> probe;
    ls::Sampler order(world(), 21);
    const auto pass = [&] { return ls::prefetch(order.batches(x), torch::kCPU); };
    probe.trainer.fit(order, pass, loss, {.checkpoint = folder.path, .progress = false, .steps = steps});
    return probe.applied();
  };
  Probe<> plain;
  ls::Sampler order(world(), 21);
  plain.trainer.fit(order, x, loss, {.progress = false, .steps = 12});
  run(2);
  CHECK(run(12) == plain.applied());
}
