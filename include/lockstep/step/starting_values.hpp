// Restores on resume what the saved run had changed between its steps.
#pragma once

#include <string>

#include "lockstep/parameters/registry.hpp"
#include "lockstep/step/policy_set.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

/// The policies' settings and the parameters' `requires_grad`, as the trainer was built and as it took its first step.
///
/// A program that resumes with one of those values is the saved one started again, and gets what that had changed it
/// to. Any other value is a choice, and stays.
class StartingValues {
 public:
  void note_construction(const PolicySet& policies, const Registry& registry) { built_ = read(policies, registry); }

  void note_step(const PolicySet& policies, const Registry& registry) {
    if (!std::exchange(started_, true)) first_ = read(policies, registry);
  }

  [[gnu::cold]] void save(Values& values, const PolicySet& policies, const Registry& registry) const {
    Strings rows;
    for (const auto& [name, now] : read(policies, registry)) {
      const auto from = [&, &name = name, &now = now](const Values& start) {
        return (start.contains(name) ? start.at(name) : now).toDouble();
      };
      rows.push_back(text({from(built_), " ", from(first_), " ", now.toDouble(), " ", name}));
    }
    values[key] = pack_strings(rows);
  }

  /// `saved` is what `save` wrote under `key`.
  [[gnu::cold]] void restore(const std::string& saved, const PolicySet& policies, const Registry& registry,
                             bool warns) {
    note_step(policies, registry);
    const Values given = read(policies, registry);
    Values restored;
    for (const std::string& line : unpack_strings(saved)) {
      std::string_view row = line;
      const auto next = [&] { return parse_number<double>(take_until(row, ' ')).value_or(NAN); };
      const double built = next(), first = next(), last = next();
      const std::string name(row);
      if (!given.contains(name) || given.at(name).toDouble() == last) continue;
      const double now = given.at(name).toDouble();
      if ((now == built || now == first) && std::abs(last) < 0x1p63) {
        restored[name] = last;
      } else if (std::exchange(warns, false)) {
        warn({"the checkpoint was saved with ", name.substr(0, name.rfind('#')), " = ", last, ", but this run has ",
              now, ", and keeps that"});
      }
    }
    policies.visit_fields([&](const char* policy, std::size_t position, const Setting& field) {
      const auto found = restored.find(name_of(policy, position, field));
      if (found != restored.end() && field.assign) field.assign(field.address, found->second.toDouble());
    });
    for (const NamedTensor& parameter : registry.parameters()) {
      const auto found = restored.find(name_of(parameter));
      if (found != restored.end()) parameter.tensor.set_requires_grad(found->second.toDouble() != 0);
    }
  }

  static constexpr const char* key = "settings";

 private:
  static std::string name_of(const char* policy, std::size_t position, const Setting& field) {
    return text({policy, "'s ", field.name, "#", position});
  }
  static std::string name_of(const NamedTensor& parameter) { return text({"requires_grad of ", parameter.name, "#"}); }

  [[gnu::cold]] static Values read(const PolicySet& policies, const Registry& registry) {
    Values values;
    policies.visit_fields([&](const char* policy, std::size_t position, const Setting& field) {
      values[name_of(policy, position, field)] = field.value;
    });
    for (const NamedTensor& parameter : registry.parameters())
      values[name_of(parameter)] = parameter.tensor.requires_grad() ? 1.0 : 0.0;
    return values;
  }

  Values built_;
  Values first_;
  bool started_ = false;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
