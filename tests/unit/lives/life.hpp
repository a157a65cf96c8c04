// One life of a model: the programs that train it, the reference beside them, and the comparison after each event.
#pragma once

#include "../warnings.hpp"
#include "dice.hpp"
#include "judge.hpp"

namespace lives {

/// Every rank holds one. Only rank 0 runs the reference, and judges what all ranks report.
struct Life {
  Life(std::uint64_t number, std::filesystem::path folder, bool with_recipes)
      : dice(number, world().device()),
        folder(std::move(folder)),
        mix(with_recipes ? &mixes_for_recipes()[number % mixes_for_recipes().size()]
                         : &mixes()[number % mixes().size()]),
        policies(mix->policies),
        tiny(dice.one_in(6)),
        optimizers(dice.optimizers()),
        job_settings(dice.settings(policies, world().size(), tiny)),
        setup{job_settings} {
    if (policies.autocast != torch::Dtype::Undefined) setup.type = torch::kFloat32;
    if (policies.master_weights) setup.type = torch::kBFloat16;
    if (dice.one_in(4)) setup.frozen = 1U << dice.between(0, tiny ? 1 : 4);
    setup.recomputes = with_recipes && !dice.one_in(3);
    optimizers.muon = with_recipes && !tiny && dice.one_in(2);
    if (optimizers.muon) judge.allow_for_bf16();
    const std::int64_t seed = dice.between(0, 1'000'000);
    programs.push_back(build(setup, seed));
    if (rank() != 0) return;
    reference::Model model = reference::Model::draw(tiny, seed);
    setup.apply_to(model);
    loop.emplace(model, ranks(), optimizers, policies, setup.settings);
  }

  ls::World& current_world() { return alone ? single : world(); }
  int ranks() { return current_world().size(); }
  AnyTrainer& trainer() const { return *programs[0]->trainer; }

  /// With master weights, Ema may average those or the rounded ones.
  double averages_tolerance() const { return policies.master_weights ? 0x1p-8 : judge.tolerance(); }

  /// Each rank of a job starts from other weights.
  std::unique_ptr<Program> build(const Setup& with, std::int64_t seed) {
    auto program = std::make_unique<Program>(reference::Model::draw(tiny, seed + current_world().rank(), first_rows),
                                             optimizers, with);
    program->random_state = at::make_generator<at::CPUGeneratorImpl>(seed + current_world().rank()).get_state();
    program->trainer = mix->make(current_world(), program->net, program->optimizers, with.settings);
    return program;
  }

  /// Does the same to every program, and keeps what each returns for `check`.
  void ask(c10::function_ref<Tensor(Program&)> event) {
    for (const auto& program : programs) program->run([&] { answers.push_back(flat({event(*program)})); });
  }

  /// Says what the next rank should have answered. One call serves for all ranks.
  void expect(const Tensor& answer, double tolerance, torch::Dtype type = torch::kFloat64) {
    expected.push_back({flat({answer}), tolerance, type});
  }

  /// A collective of the job. Returns what is wrong, on every rank, or nothing.
  std::string check() {
    answers.resize(programs.size(), flat({}));
    std::vector<Tensor> own;
    for (std::size_t i = 0; i < programs.size(); ++i) {
      if (programs[i]->trainer->in_sync()) programs[i]->trainer->verify();
      own.push_back(report(*programs[i], answers[i]).pack());
    }
    const std::vector<Tensor> all = world().gather(torch::stack(own));
    if (loop) {
      judge.allow_for(policies, setup.type);
      for (int r = 0; r < world().size(); ++r) judge_rank(r, all);
      for (int r = 0; r < ranks(); ++r) adopt(loop->replicas[r], Report::unpack(all[r][0]));
    }
    answers.clear();
    expected.clear();
    return world().broadcast(judge.complaints);
  }

  Dice dice;
  std::filesystem::path folder;
  const Mix* mix;
  Policies policies;
  bool tiny;
  reference::Optimizers optimizers;
  Settings job_settings;  // Its group sizes are those for the whole job.
  Setup setup;
  std::optional<Setup> first_setup;  // The newest trainer's, at its first step or when it loaded a checkpoint.
  std::optional<reference::Rates> starting_rates;  // Of a trainer that has taken over the optimizers.
  int checkpoints = 0;
  std::int64_t first_rows = reference::vocabulary;  // The table's, when the newest trainer was built.
  bool has_edited = false;

  /// While `alone`, each rank lives the same life in a world of its own.
  bool alone = false;
  ls::World single = ls::World::single(world().device());

  /// The first never resumes at its own size. The second, if there is one, has, and must stay bit-identical to it.
  std::vector<std::unique_ptr<Program>> programs;
  std::optional<reference::Loop> loop;
  Judge judge;

 private:
  struct Expected {
    Tensor answer;
    double tolerance;
    torch::Dtype type;
  };

  /// Sharded ones are seen only when they are swapped in.
  bool reports_averages() const { return policies.ema && !policies.shards_weights && trainer().steps() > 0; }

  Report report(const Program& program, const Tensor& answer) {
    AnyTrainer& seen = *program.trainer;
    const reference::Model& model = program.net->model;
    Tensor averages = flat({});
    Tensor weights;
    seen.reading([&] { weights = flat(model.weights); });
    if (reports_averages()) {
      const Net target(reference::Model::draw(tiny, 0, model.table_rows()));
      seen.ema->copy_to(target);
      averages = averaged_part(target->model, setup.settings);
    }
    double frozen = 0;
    for (std::size_t i = 0; i < model.weights.size(); ++i) frozen += model.weights[i].requires_grad() ? 0 : 1U << i;
    return {weights, flat(model.buffers), averages,
            numbers_of({static_cast<double>(seen.steps()), seen.in_sync() ? 1.0 : 0.0, frozen,
                        static_cast<double>(model.type()), seen.fp16 ? seen.fp16->scale() : 0}),
            answer};
  }

  void judge_rank(int r, const std::vector<Tensor>& all) {
    const std::string who = "rank " + std::to_string(r) + "'s ";
    const int own = alone ? 0 : r;
    const reference::Replica& replica = loop->replicas[own];
    const Report report = Report::unpack(all[r][0]);
    judge.compare(who + "weights", report.weights, flat(replica.exact), judge.tolerance(), setup.type);
    judge.compare(who + "buffers", report.buffers, flat(replica.model.buffers), judge.loose_tolerance(), setup.type);
    if (reports_averages()) {
      judge.compare(who + "averages", report.averages, averaged_part(replica.averages, setup.settings),
                    averages_tolerance());
    }
    judge.compare(who + "steps, in_sync, frozen weights, type and loss scale", report.numbers,
                  numbers_of({static_cast<double>(loop->steps()), loop->in_sync() ? 1.0 : 0.0, 1.0 * setup.frozen,
                              static_cast<double>(setup.type), policies.scales_loss() ? replica.loss_scale.scale : 0}),
                  0);
    if (!expected.empty()) {
      const Expected& right = expected[std::min<std::size_t>(own, expected.size() - 1)];
      judge.compare(who + "answer", report.answer, right.answer, right.tolerance, right.type);
    }
    if (programs.size() > 1) judge.compare(who + "resumed run, against the unbroken", all[r][1], all[r][0], 0);

    const auto peer = static_cast<int>(loop->in_sync() || alone ? 0 : r - r % replica.outcome.ranks);
    const Report peers = Report::unpack(all[peer][0]);
    const std::string against = ", against rank " + std::to_string(peer) + "'s";
    judge.compare(who + "weights" + against, report.weights, peers.weights, 0);
    judge.compare(who + "averages" + against, report.averages, peers.averages, 0);
  }

  static void adopt(reference::Replica& replica, const Report& report) {
    unflatten(report.weights, replica.model.weights);
    unflatten(report.buffers, replica.model.buffers);
    if (replica.model.type() != torch::kBFloat16) replica.forget_low_bits();
  }

  std::vector<Tensor> answers;     // By program.
  std::vector<Expected> expected;  // By rank, or one for all.
};

}  // namespace lives
