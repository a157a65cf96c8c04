// Data sets, and samplers that go by length.
#include <set>

#include "output.hpp"
#include "recording_double.hpp"

namespace dataset_tests {

using Numbers = std::vector<std::int64_t>;

/// Row i has the `id` i, `tokens` that count up from 100 i, and `targets` that ignore the first of them.
struct File : SharedFolder {
  explicit File(const Numbers& lengths) {
    std::vector<Tensor> rows;
    for (const std::int64_t length : lengths) rows.push_back(100 * std::ssize(rows) + torch::arange(length));
    const Tensor tokens = torch::cat(rows);
    const Tensor offsets = torch::cat({torch::zeros(1, torch::kLong), torch::tensor(lengths).cumsum(0)});
    write({{"id", torch::arange(std::ssize(lengths))},
           {"tokens", tokens},
           {"tokens.offsets", offsets},
           {"targets", tokens.masked_fill(tokens % 100 == 0, -100).to(torch::kInt)},
           {"targets.offsets", offsets.clone()},
           {"frames", torch::stack({tokens, -tokens}, 1).to(torch::kDouble)},
           {"frames.offsets", offsets.clone()}});
  }

  void write(const std::map<std::string, Tensor>& tensors) const {
    const auto holder = std::make_shared<nn::Module>();
    Strings names;
    for (const auto& [name, tensor] : tensors) {
      holder->register_buffer(std::to_string(names.size()), tensor);
      names.push_back(name);
    }
    const auto rename = [&](const std::string& number) { return names[std::stoi(number)]; };
    on_rank_0([&] { ls::export_weights(holder, file(), {.rename = rename}); });
  }

  using Strings = std::vector<std::string>;
  std::string file() const { return path / "data.safetensors"; }
  ls::Dataset open(Numbers lengths = {}) const {
    return ls::Dataset(file(), {.pad = {{"tokens", 0}, {"targets", -100}}, .lengths = std::move(lengths)});
  }
};

/// From 2 to 60, and mostly short.
inline Numbers drawn_lengths(std::int64_t rows) {
  Numbers lengths;
  for (std::int64_t i = 0; i < rows; ++i) lengths.push_back(2 + (i * 7919 % 59) * (i * 104729 % 61) / 60);
  return lengths;
}

inline Numbers numbers_of(const Tensor& tensor) {
  const Tensor all = tensor.to(torch::kLong).contiguous();
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

inline std::vector<Numbers> pass_of(ls::Sampler sampler, const ls::Dataset& data) {
  std::vector<Numbers> batches;
  for (const ls::Rows& batch : sampler.batches(data)) batches.push_back(numbers_of(batch["id"]));
  return batches;
}

inline constexpr auto loss = [](Pair& pair, const ls::Rows& b) {
  const Tensor errors = pair->w * torch::sin(b["tokens"].to(torch::kDouble)) + pair->v * b.positions("tokens") / 30 - 1;
  return ls::LossSum{(errors.square() * (b["targets"] != -100)).sum(), b.count("targets")};
};

struct Way {
  ls::SamplerOptions options;
  ls::LengthOptions by_length;
};

inline const std::vector<Way> ways{{{.batch_size = 12}, {.group = true}},
                                   {{}, {.group = true, .tokens = 200}},
                                   {{}, {.tokens = 200}},
                                   {{.batch_size = 2}, {.pack = 100}},
                                   {{.shuffle = false}, {.tokens = 256, .pack = 64}}};

}  // namespace dataset_tests

TEST_CASE("a data set pads each column with its own value, packs, and rounds lengths up") {
  using namespace dataset_tests;
  const File file({3, 1, 2, 0});
  const ls::Dataset data = file.open();
  CHECK(data.samples() == 4);
  CHECK(data.length(2) == 2);

  const ls::Rows padded = data.batch({2, 0, 3});
  CHECK(numbers_of(padded["id"]) == Numbers{2, 0, 3});
  CHECK(padded["tokens"].equal(torch::tensor({{200, 201, 0}, {0, 1, 2}, {0, 0, 0}})));
  CHECK(padded["targets"].equal(torch::tensor({{-100, 201, -100}, {-100, 1, 2}, {-100, -100, -100}}, torch::kInt)));
  CHECK(numbers_of(padded.mask("tokens")) == Numbers{1, 1, 0, 1, 1, 1, 0, 0, 0});
  CHECK(padded.count("tokens").item<int>() == 5);
  CHECK(padded.count("targets").item<int>() == 3);
  CHECK(numbers_of(padded.places("targets")) == Numbers{1, 4, 5});

  const ls::Rows packed = file.open({8, 3, 5}).batch({1, 0, 2}, {2, 1});
  CHECK(packed["tokens"].equal(torch::tensor({{100, 0, 1, 2, 0}, {200, 201, 0, 0, 0}})));
  CHECK(numbers_of(packed.positions("tokens")) == Numbers{0, 0, 1, 2, 0, 0, 1, 0, 0, 0});

  const ls::Rows frames = ls::Dataset(file.file(), {.pad = {{"frames", 0.5}}}).batch({1, 2});
  CHECK(frames["frames"].equal(
      torch::tensor({{{100.0, -100.0}, {0.5, 0.5}}, {{200.0, -200.0}, {201.0, -201.0}}}, torch::kDouble)));
  CHECK(frames.count("frames").item<int>() == 6);

  file.write(
      {{"codes", torch::tensor({{1, -100}, {-100, -100}, {2, 3}})}, {"codes.offsets", torch::tensor({0, 2, 3})}});
  const ls::Rows codes = ls::Dataset(file.file(), {.pad = {{"codes", 0}}}).batch({0, 1});
  CHECK(codes.count("codes").item<int>() == 3);
  CHECK(numbers_of(codes.places("codes")) == Numbers{0, 4, 5});

  file.write({{"tokens", torch::arange(6).view({3, 2})}, {"targets", torch::arange(3).view({3, 1})}});
  CHECK(file.open({3}).batch({2})["tokens"].equal(torch::tensor({{4, 5, 0}})));
}

TEST_CASE("a data set names what is wrong") {
  using namespace dataset_tests;
  const File file({3, 9, 2});
  const ls::Dataset data = file.open();
  CHECK_ERROR(data.batch({0})["frames"], "no column frames, only id, targets, tokens");
  CHECK_ERROR(data.batch({0}).mask("id"), "id is not padded");
  CHECK_ERROR(data.batch({3}), "it has 3 rows, and so no row 3");
  CHECK_ERROR(data.batch({0, 1}, {1}), "packs do not divide");
  CHECK_ERROR(ls::Dataset(file.file(), {.pad = {{"labels", 0}}}), "data.safetensors: it has no column labels");
  CHECK_ERROR(ls::Dataset(file.file(), {.pad = {{"tokens", 0.5}}}), "tokens is Long, which cannot hold 0.5");
  CHECK_ERROR(ls::Dataset(file.file(), {.pad = {{"id", 0}}}), "id has one number a row");
  CHECK_ERROR(file.open({4, 8}), "row 1 has a length of 9, but the greatest of .lengths is 8");
  CHECK_ERROR(ls::Sampler(world(), data, {}, {.pack = 8}), "row 1 has a length of 9, but the sampler's .pack is 8");
  CHECK_ERROR(ls::Sampler(world(), data, {}, {.tokens = 8}), "row 1 has a length of 9");
  CHECK_ERROR(ls::Sampler(world(), file.open({16}), {}, {.tokens = 12}), "cannot hold a sequence of 16");
  CHECK_ERROR(ls::Sampler(world(), data, {.batch_size = 2}, {.tokens = 64}), "not both");
  CHECK_ERROR(ls::Sampler(world(), ls::Dataset(file.file()), {}, {.group = true}), "needs a data set with a .pad");

  on_rank_0([&] { std::filesystem::resize_file(file.file(), std::filesystem::file_size(file.file()) - 4); });
  CHECK_ERROR(file.open(), "data.safetensors: it is damaged: it ends too early");
  CHECK_ERROR(data.batch({2}), "data.safetensors: it has become shorter");
  file.write({{"tokens", torch::arange(4)}, {"tokens.offsets", torch::tensor({0, 3, 5})}});
  CHECK_ERROR(ls::Dataset(file.file(), {.pad = {{"tokens", 0}}}), "row 1 lies outside its column");
  file.write({{"a", torch::arange(4)}, {"b", torch::arange(3)}});
  CHECK_ERROR(ls::Dataset(file.file()), "b has 3 rows, but a has 4");
  CHECK_ERROR(ls::Dataset(file.path / "absent"), "absent: No such file");
}

TEST_CASE("batches by length hold every row once, and are the same at any world size and from any position") {
  using namespace dataset_tests;
  const File file(drawn_lengths(4500));  // Two pools.
  const ls::Dataset data = file.open();
  ls::World alone = ls::World::single();
  for (const auto& [options, by_length] : ways) {
    ls::Sampler whole(alone, data, options, by_length), shared(world(), data, options, by_length);
    std::vector<Numbers> all;
    std::multiset<std::int64_t> seen;
    std::int64_t real = 0, room = 0, largest = 0;
    for (const ls::Rows& batch : whole.batches(data)) {
      const Numbers& rows = all.emplace_back(numbers_of(batch["id"]));
      seen.insert(rows.begin(), rows.end());
      real += batch.count("tokens").item<std::int64_t>();
      room += batch["tokens"].numel();
      largest = std::max(largest, batch["tokens"].numel());
    }
    CHECK(Numbers(seen.begin(), seen.end()) == numbers_of(torch::arange(4500)));
    if (by_length.group || by_length.pack > 0) CHECK(real > room * 95 / 100);
    if (by_length.tokens > 0) CHECK(largest == by_length.tokens);

    // One rank stops after so many batches, and all go on from there.
    const std::int64_t stop = std::ssize(all) * 8 / 9;
    shared.seek(whole.position_after(stop));
    std::vector<Numbers> own;
    for (std::size_t i = stop + rank(); i < all.size(); i += world().size()) own.push_back(all[i]);
    CHECK(pass_of(shared, data) == own);
    CHECK(shared.position_after(2) == whole.position_after(stop + 2L * world().size()));
    CHECK(shared.position_after(std::ssize(all)) == ls::Position{0, 4500});
    CHECK((pass_of(whole, data) != all) == options.shuffle);
  }

  const auto full = pass_of({world(), data, {.batch_size = 7, .drop_last = true}, {.group = true}}, data);
  CHECK(std::ssize(full) == 4500 / 7 / world().size());
  CHECK(std::all_of(full.begin(), full.end(), [](const Numbers& batch) { return batch.size() == 7; }));
}

TEST_CASE("with drop_last every packed batch is full, at any world size and from any position") {
  using namespace dataset_tests;
  const File file(drawn_lengths(9000));  // Three pools.
  const ls::Dataset data = file.open();
  ls::World alone = ls::World::single();
  const ls::SamplerOptions options{.batch_size = 7, .drop_last = true};
  ls::Sampler whole(alone, data, options, {.pack = 60}), shared(world(), data, options, {.pack = 60});
  std::vector<Numbers> all;
  std::set<std::int64_t> seen;
  for (const ls::Rows& batch : whole.batches(data)) {
    CHECK(batch["tokens"].size(0) == 7);
    CHECK(batch["tokens"].size(1) <= 60);
    for (const std::int64_t row : all.emplace_back(numbers_of(batch["id"]))) REQUIRE(seen.insert(row).second);
  }
  CHECK(seen.size() == 9000 / 7 * 7);

  const std::int64_t stop = std::ssize(all) * 2 / 3;
  shared.seek(whole.position_after(stop));
  std::vector<Numbers> own;
  for (std::size_t i = stop; i + world().size() <= all.size(); i += world().size()) own.push_back(all[i + rank()]);
  CHECK(pass_of(shared, data) == own);
}

TEST_CASE("predict refuses batches in the file's order from a sampler that goes by length") {
  using namespace dataset_tests;
  const File file(drawn_lengths(20));
  Probe<> probe;
  ls::Sampler order(world(), file.open(), {.batch_size = 4, .shuffle = false}, {.group = true});
  const auto own_batches = [] { return torch::arange(20).split(4); };
  CHECK_ERROR(probe.trainer.predict(order, own_batches, [](Pair&, const Tensor& ids) { return ids; }),
              "does not draw from its sampler");
}

TEST_CASE("fit on a data set equals a plain loop over its rows, resumes exactly, and evaluates and predicts") {
  using namespace dataset_tests;
  const Numbers lengths = drawn_lengths(150);
  const File file(lengths);
  const ls::Dataset data = file.open();
  ls::World alone = ls::World::single();
  const auto plain_loss = [&](const Pair& pair, const Numbers& rows) {
    std::vector<Tensor> errors;
    for (const std::int64_t row : rows) {
      const Tensor places = torch::arange(1, lengths[row], torch::kDouble);
      errors.push_back(pair->w * torch::sin(100 * row + places) + pair->v * places / 30 - 1);
    }
    return torch::cat(errors).square().mean();
  };

  for (const Way& way : ways) {
    Pair plain;
    torch::optim::SGD sgd(plain->parameters(), 0.1);
    const ls::Sampler whole(alone, data, way.options, way.by_length);
    for (int epoch = 0; epoch < 2; ++epoch) {
      const std::vector<Numbers> batches = pass_of(whole, data);
      for (std::size_t first = 0; first < batches.size(); first += world().size()) {
        Numbers rows;
        for (std::size_t i = first; i < std::min(first + world().size(), batches.size()); ++i)
          rows.insert(rows.end(), batches[i].begin(), batches[i].end());
        sgd.zero_grad();
        plain_loss(plain, rows).backward();
        sgd.step();
      }
    }

    const auto train = [&](const std::string& folder, std::int64_t stop_at) {
      Probe<> run;
      run.optimizer.param_groups()[0].options().set_lr(0.1);
      ls::Sampler order(world(), data, way.options, way.by_length);
      const auto on_step = [&](ls::FitStep& step) { step.steps() == stop_at ? step.stop() : void(); };
      run.trainer.fit(order, data, loss, {.epochs = 2, .checkpoint = folder, .progress = false, .on_step = on_step});
      const Tensor all = torch::arange(150);
      order.seek({});
      CHECK(run.trainer.evaluate(ls::prefetch(order.batches(data), torch::kCPU), loss).loss.item<double>() ==
            near(plain_loss(run.pair, numbers_of(all)).item<double>()));
      CHECK(run.trainer.predict(order, data, [](Pair&, const ls::Rows& b) { return b["id"]; }).equal(all));
      return weights_of(run.pair);
    };
    const SharedFolder folder;
    const Tensor unbroken = train("", 0);
    CHECK(distance(unbroken, weights_of(plain)) < 1e-12);
    CHECK_FALSE(train(folder.path, 1).equal(unbroken));
    CHECK(train(folder.path, 0).equal(unbroken));
  }
}

TEST_CASE("fit refuses to go on in mid-epoch with other batches by length") {
  using namespace dataset_tests;
  const File file(drawn_lengths(300));
  const auto train = [&](std::int64_t tokens) {
    Probe<> run;
    ls::Sampler order(world(), file.open(), {}, {.tokens = tokens});
    run.trainer.fit(order, file.open(), loss,
                    {.checkpoint = file.path / "run", .progress = false, .on_step = [](auto& step) { step.stop(); }});
  };
  train(200);
  CHECK_ERROR(train(100), "tokens 200");
}

TEST_CASE("Capture replays a data set's batches, once their lengths are rounded up") {
  using namespace dataset_tests;
  const File file(drawn_lengths(300));
  const ls::Dataset data = file.open({32, 64});
  const recording::OnTheCpu recorder;
  const auto train = [&](auto&& run) {
    run.optimizer.param_groups()[0].options().set_lr(0.1);
    run.trainer.fit(ls::Sampler(world(), data, {.batch_size = 4, .drop_last = true}).batches(data), loss);
    return weights_of(run.pair);
  };
  const std::int64_t before = recording::replays;
  CHECK(train(Probe<ls::Capture>()).equal(train(Probe<>())));
  CHECK(recording::replays > before);
}
