// Per-parameter state in a checkpoint: flat pieces, which any other sharding can put together again.
//
//     PREFIX begin/NAME   where this rank's elements of the parameter start
//     PREFIX FIELD/NAME   a number, or a flat tensor of those elements
#pragma once

#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpointable.hpp"
#include "lockstep/parameters/shard_map.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

[[gnu::cold]] inline void save_pieces(Values& into, const std::string& prefix, const std::string& name,
                                      const Values& state, Span own) {
  if (state.empty()) return;
  into[text({prefix, "begin/", name})] = own.begin;
  for (const auto& [field, value] : state) {
    into[text({prefix, field, "/", name})] = value.isTensor() ? value.toTensor().reshape(-1) : value;
  }
}

/// This rank's shard of such state, on the CPU, from however the checkpoint's ranks had cut it.
class PieceAssembly {
 public:
  /// `other_fields` are under the same prefix, but are no parameter's state.
  PieceAssembly(const NamedTensors& parameters, const ShardMap& shards, std::string prefix, Strings other_fields)
      : parameters_(parameters),
        shards_(shards),
        prefix_(std::move(prefix)),
        other_fields_(std::move(other_fields)),
        states_(parameters.size()) {
    other_fields_.emplace_back("begin");
  }

  bool has_gaps() const { return missing_ != 0; }
  const Values& state(std::size_t parameter) const { return states_[parameter]; }

  [[gnu::cold]] void take_from(SavedValues& part) {
    const Strings fields = fields_in(part);
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const std::string& name = parameters_[i].name;
      if (!shards_.owns(i) || !part.has(key("begin", name))) continue;
      const std::int64_t begin = part.read(key("begin", name)).toInt();
      for (const std::string& field : fields) {
        if (part.has(key(field, name))) take(part, i, field, begin);
      }
    }
  }

 private:
  std::string key(const std::string& field, const std::string& name) const { return text({prefix_, field, "/", name}); }

  /// A field with a colon in it belongs to a longer prefix.
  [[gnu::cold]] Strings fields_in(const SavedValues& part) const {
    Strings fields;
    for (const std::string& name : part.names(prefix_)) {
      const std::string field = name.substr(0, name.find('/'));
      if ((!fields.empty() && fields.back() == field) || field.find(':') != std::string::npos) continue;
      if (std::find(other_fields_.begin(), other_fields_.end(), field) == other_fields_.end()) fields.push_back(field);
    }
    return fields;
  }

  [[gnu::cold]] void take(SavedValues& part, std::size_t parameter, const std::string& field, std::int64_t begin) {
    const auto& [name, weight] = parameters_[parameter];
    const Span own = shards_.own(parameter, weight.numel());
    c10::IValue& kept = states_[parameter][field];
    if (!kept.isNone() && (!kept.isTensor() || begin >= own.begin + own.length)) return;
    const c10::IValue saved = part.read(key(field, name));
    if (!saved.isTensor()) {
      kept = saved;
      return;
    }

    const at::Tensor& piece = saved.toTensor();
    if (begin < 0 || piece.dim() != 1 || begin + piece.numel() > weight.numel())
      fail({key(field, name), " does not fit the parameter"});
    if (kept.isNone()) {
      kept = at::empty(shards_.in_pieces(parameter) ? at::IntArrayRef(own.length) : weight.sizes(), piece.options());
      missing_ += own.length;
    }
    const std::int64_t from = std::max(begin, own.begin);
    const std::int64_t length = std::min(begin + piece.numel(), own.begin + own.length) - from;
    if (length <= 0) return;
    kept.toTensor().view(-1).narrow(0, from - own.begin, length).copy_(piece.narrow(0, from - begin, length));
    missing_ -= length;
  }

  const NamedTensors& parameters_;
  const ShardMap& shards_;
  std::string prefix_;
  Strings other_fields_;
  std::vector<Values> states_;
  std::int64_t missing_ = 0;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
