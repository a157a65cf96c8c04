// The two ways in which PyTorch names the tensors of weight norm and of spectral norm.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "lockstep/support/error.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// For each name that a model answers to, the index of its tensor.
using NameIndex = std::map<std::string, std::size_t, std::less<>>;

/// torch.nn.utils has "conv.weight_g", where torch.nn.utils.parametrizations has
/// "conv.parametrizations.weight.original0".
struct Spelling {
  std::string_view as_hook, as_parametrization;
};

/// Adds the other spelling of a norm's tensors, if the model has all of them for this weight of this module.
inline void add_other_spelling(NameIndex& names, std::string_view module, std::string_view weight,
                               std::initializer_list<Spelling> norm) {
  std::map<std::string, std::string> from_hook, from_parametrization;
  for (const Spelling& tensor : norm) {
    const std::string hook = text({module, weight, tensor.as_hook});
    const std::string parametrization = text({module, "parametrizations.", weight, tensor.as_parametrization});
    if (names.contains(hook)) from_hook[hook] = parametrization;
    if (names.contains(parametrization)) from_parametrization[parametrization] = hook;
  }
  for (const auto* found : {&from_hook, &from_parametrization}) {
    if (found->size() < norm.size()) continue;
    for (const auto& [own, other] : *found) names.emplace(other, names.at(own));
  }
}

inline void add_other_spellings(NameIndex& names, std::string_view name) {
  constexpr std::string_view container = "parametrizations.";
  std::string_view module, weight;
  if (const std::size_t start = name.rfind(container); start != std::string_view::npos) {
    module = name.substr(0, start);
    weight = name.substr(start + container.size());
    weight = weight.substr(0, weight.find('.'));
  } else if (name.ends_with("_v")) {
    weight = name.substr(name.rfind('.') + 1);
    module = name.substr(0, name.size() - weight.size());
    weight.remove_suffix(2);
  } else {
    return;
  }
  add_other_spelling(names, module, weight, {{"_g", ".original0"}, {"_v", ".original1"}});
  add_other_spelling(names, module, weight, {{"_orig", ".original"}, {"_u", ".0._u"}, {"_v", ".0._v"}});
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
