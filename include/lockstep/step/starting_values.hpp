// Whose value a setting has after a load: the checkpoint's, or the program's.
#pragma once

#include <string>
#include <vector>

#include "lockstep/compose/policy_set.hpp"
#include "lockstep/optim/optimizer_set.hpp"
#include "lockstep/parameters/registry.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The settings are the optimizers' options, the policies' fields, each parameter's `requires_grad`, and in a call of
/// `fit` each module's train or eval mode. A checkpoint has what its run started with, and what that had become.
///
/// A program that gives a setting the saved run's starting value is that run started again, and gets what it had
/// become. Any other value is a choice, and stays.
class StartingValues : Immovable {
 public:
  /// The values that a load is to leave.
  struct Resumed {
    Values options;
    Values others;
    Values given;        // What this run counts as having started with.
    std::string choice;  // The first that stays as the program has it, in words.
  };

  StartingValues(const PolicySet& policies, OptimizerSet& optimizers, Registry& registry)
      : policies_(policies), optimizers_(optimizers), registry_(registry) {}

  /// At construction, and at a resume that finds no checkpoint.
  void note_construction() {
    if (!started_) built_ = read();
  }

  void begin_step() {
    if (!std::exchange(started_, true)) given_ = read();
  }

  /// After a step. What differs from this later, the program has set.
  void remember() {
    remembered_.clear();
    visit([&](Name, double value) { remembered_.push_back(value); });
    if (layout_is_new_ || remembered_names_.size() != remembered_.size()) remember_names();
  }

  void note_new_layout() { layout_is_new_ = true; }

  /// Returns a checksum of what the call starts with.
  [[gnu::cold]] std::uint64_t begin_fit() {
    given_ = std::exchange(fit_has_returned_, false) ? read() : given_now();
    started_ = in_fit_ = true;
    remember();
    given_.merge(read());
    Hash hash;
    for (const auto& [name, value] : given_) hash.real(value.toDouble());
    return hash.value();
  }

  /// A call that has thrown or was interrupted may be made again, and then starts with the same values.
  [[gnu::cold]] void end_fit(bool has_returned) {
    in_fit_ = false;
    fit_has_returned_ = has_returned;
    remember();
  }

  [[gnu::cold]] void save(Values& values) {
    Strings rows;
    for (const auto& [name, now] : read()) {
      const auto from = [&, &name = name, &now = now](const Values& start) {
        return (start.contains(name) ? start.at(name) : now).toDouble();
      };
      rows.push_back(text({from(built_), " ", from(given_), " ", now.toDouble(), " ", name}));
    }
    values[key] = pack_strings(rows);
  }

  /// `saved` has what `save` wrote, unless it is of format 1. This changes nothing.
  [[gnu::cold]] Resumed resume(const Values& saved) {
    const Values live = read();
    Resumed resumed{.options = {}, .others = {}, .given = given_now(), .choice = {}};
    for (const std::string& line : unpack_strings(saved.contains(key) ? saved.at(key).toStringRef() : "")) {
      std::string_view row = line;
      const auto next = [&] { return parse_number<double>(take_until(row, ' ')).value_or(NAN); };
      const double built = next(), first = next(), last = next();
      const std::string name(row);
      if (!live.contains(name) || !resumed.given.contains(name)) continue;
      if (in_fit_ && live.at(name).toDouble() == first) resumed.given[name] = first;
      const double given = resumed.given[name].toDouble();
      const bool same_start = (given == first || (given == built && !in_fit_)) && std::abs(last) < 0x1p63;
      const double value = same_start ? last : live.at(name).toDouble();
      (name.starts_with(option_prefix) ? resumed.options : resumed.others)[name] = value;
      if (value != last && resumed.choice.empty())
        resumed.choice = text({name.substr(0, name.rfind('#')), " = ", last, ", but this run has ", value});
    }
    return resumed;
  }

  [[gnu::cold]] void finish(const Resumed& resumed) {
    write(resumed.others);
    given_ = resumed.given;
    if (!std::exchange(started_, true)) built_ = given_;
  }

  [[gnu::cold]] Values read() {
    Values values;
    const auto note = [&](Name name, double value) { values[text(name)] = value; };
    visit(note);
    if (in_fit_) visit_modes(note);
    return values;
  }

  /// The values of `read` without their names, which is cheap enough for every step.
  std::vector<double> list() {
    std::vector<double> values;
    const auto note = [&](Name, double value) { values.push_back(value); };
    visit(note);
    if (in_fit_) visit_modes(note);
    return values;
  }

  [[gnu::cold]] void go_back_to(const std::vector<double>& listed) {
    std::size_t next = 0;
    const auto assign = [&](Name, double& value) { value = listed.at(next++); };
    visit(assign);
    if (in_fit_) visit_modes(assign);
  }

  /// The program has not set these.
  [[gnu::cold]] void write(const Values& values) {
    const auto assign = [&](Name name, double& value) {
      if (const auto found = values.find(text(name)); found != values.end()) value = found->second.toDouble();
    };
    remembered_.clear();
    visit([&](Name name, double& value) {
      assign(name, value);
      remembered_.push_back(value);
    });
    remember_names();
    if (in_fit_) visit_modes(assign);
  }

 private:
  using Name = std::initializer_list<Piece>;
  /// What it leaves in the value is kept.
  using Visitor = c10::function_ref<void(Name, double&)>;
  static constexpr const char* key = "settings";
  static constexpr const char* option_prefix = "the optimizer's ";

  void visit(Visitor visitor) {
    const std::vector<OptimizerGroup>& groups = optimizers_.groups();
    optimizers_.visit_options([&](const GroupOption& option) {
      // A group that has just been added has no name yet.
      if (option.group < groups.size())
        visitor({option_prefix, option.name, "#", groups[option.group].name}, option.value);
    });
    policies_.visit_fields([&](const char* policy, std::size_t position, const Setting& field) {
      double value = field.value;
      visitor({policy, "'s ", field.name, "#", position}, value);
      if (value != field.value && field.assign) field.assign(field.address, value);
    });
    for (const auto& [name, tensor] : registry_.parameters()) {
      double value = tensor.requires_grad() ? 1 : 0;
      visitor({"requires_grad of ", name, "#"}, value);
      if ((value != 0) != tensor.requires_grad()) tensor.set_requires_grad(value != 0);
    }
  }

  [[gnu::cold]] void visit_modes(Visitor visitor) {
    int number = 0;
    for (Role& role : registry_.roles()) {
      std::vector<bool> modes = role.model.modes();
      for (auto&& training : modes) {
        double value = training ? 1 : 0;
        visitor({"is_training() of module ", number++, "#"}, value);
        training = value != 0;
      }
      if (modes != role.model.modes()) role.model.set_modes(modes);
    }
  }

  [[gnu::cold]] void remember_names() {
    remembered_names_.clear();
    visit([&](Name name, double) { remembered_names_.push_back(text(name)); });
    layout_is_new_ = false;
  }

  /// What the run started with, but for what the program has set since the last step or load.
  [[gnu::cold]] Values given_now() {
    if (!started_) return read();
    Values given = given_;
    Values remembered;
    for (std::size_t i = 0; i < remembered_.size(); ++i) remembered[remembered_names_.at(i)] = remembered_[i];
    visit([&](Name name, double value) {
      const auto found = remembered.find(text(name));
      if (found == remembered.end() || found->second.toDouble() != value) given[text(name)] = value;
    });
    return given;
  }

  const PolicySet& policies_;
  OptimizerSet& optimizers_;
  Registry& registry_;

  Values built_;                    // At construction, or at the first resume.
  Values given_;                    // At the first step or load, or at the start of the latest call of `fit`.
  std::vector<double> remembered_;  // In the order of `visit`.
  Strings remembered_names_;        // Theirs, which cost too much to list after every step.
  bool layout_is_new_ = false;
  bool started_ = false;
  bool in_fit_ = false;
  bool fit_has_returned_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
