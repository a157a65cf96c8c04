// Finds the tensors in a file written by torch.save.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/weights/pickle.hpp"
#include "lockstep/weights/stored.hpp"
#include "lockstep/weights/zip.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The pickle of a torch.save file, in which a tensor is a call to a rebuild function on a reference to a storage.
class TorchPickle {
 public:
  explicit TorchPickle(Cursor& in) : pickle_(in) {}

  /// The tensors in its dictionaries and lists. `storages` holds their data, by key.
  std::vector<StoredTensor> tensors(const Records& storages) const {
    Walk walk{.storages = storages};
    visit(pickle_.root(), "", walk);
    return std::move(walk.found);
  }

  /// Before the zip format, the pickle was followed by a list of keys, then by each storage's length and data.
  Records trailing_storages(Cursor& in) const {
    std::map<std::string_view, const ElementType*> types;
    for (const Value& value : pickle_.values()) {
      if (value.kind == Kind::persistent) types[storage_key(value)] = storage_type(value);
    }
    Records storages;
    const Pickle keys(in);
    for (const Pickle::Id id : keys.root().items) {
      const std::string_view key = keys[id].string;
      if (types[key] == nullptr) fail({"it is damaged, or holds a storage of an unknown type"});
      const std::uint64_t count = std::min<std::uint64_t>(in.number(8), ~0ULL >> 8);  // Too many, without overflow.
      storages[key] = in.take(count * c10::elementSize(types[key]->type));
    }
    return storages;
  }

 private:
  using Value = Pickle::Value;
  using Kind = Pickle::Kind;

  struct Walk {
    const Records& storages;
    std::vector<StoredTensor> found = {};
    std::vector<const Value*> ancestors = {};
    std::size_t steps = 0;  // A shared container is visited once for each path to it.
  };

  void visit(const Value& container, const std::string& prefix, Walk& walk) const {
    for (const Value* ancestor : walk.ancestors) {
      if (ancestor == &container) return;
    }
    walk.ancestors.push_back(&container);
    check_limit(walk.ancestors.size(), max_nesting, "levels of nesting");
    const std::size_t dict = walk.steps;
    const bool keyed = container.kind != Kind::sequence;
    for (std::size_t i = keyed ? 1 : 0; i < container.items.size(); i += keyed ? 2 : 1) {
      check_limit(++walk.steps, max_pickle_steps, "nested values");
      const Value& value = pickle_[container.items[i]];
      if (value.items.empty() && !is_tensor(value)) continue;

      const std::string name = prefix + (keyed ? key_text(pickle_[container.items[i - 1]]) : text({i}));
      check_limit(name.size(), max_name_bytes, "bytes in a name");
      if (is_tensor(value)) {
        walk.found.push_back({.name = name, .dict = dict});
        check_limit(walk.found.size(), max_tensors, "tensors");
        decode(value, walk.storages, walk.found.back());
      } else {
        visit(value, name + '.', walk);
      }
    }
    walk.ancestors.pop_back();
  }

  static std::string key_text(const Value& key) {
    return key.kind == Kind::integer ? text({key.integer}) : std::string(key.string);
  }

  /// The name of a function or class of PyTorch's; empty for anything else.
  std::string_view torch_name(const Value& value) const {
    if (value.kind != Kind::global) return {};
    const std::string_view module = pickle_[value.head].string;
    return module == "torch" || module.starts_with("torch.") ? pickle_[value.tail].string : std::string_view();
  }

  bool is_tensor(const Value& value) const {
    if (value.kind != Kind::call) return false;
    const std::string_view function = torch_name(pickle_[value.head]);
    // PyTorch 0.4 pickled a parameter as a call of its class.
    return function.starts_with("_rebuild_") || (function == "Parameter" && !pickle_[value.tail].items.empty());
  }

  const Value& item(const Value& tuple, std::size_t index) const {
    check_intact(tuple.kind == Kind::sequence && index < tuple.items.size(), "a tensor's description is incomplete");
    return pickle_[tuple.items[index]];
  }

  static std::int64_t integer(const Value& value) {
    check_intact(value.kind == Kind::integer, "a tensor's size, stride or offset is not an integer");
    return value.integer;
  }

  std::vector<std::int64_t> integers(const Value& given) const {
    const bool is_size = given.kind == Kind::call && torch_name(pickle_[given.head]) == "Size";
    const Value& tuple = is_size ? item(pickle_[given.tail], 0) : given;
    check_intact(tuple.kind == Kind::sequence, "a tensor's sizes or strides are not a tuple");
    check_limit(tuple.items.size(), max_dimensions, "dimensions");
    std::vector<std::int64_t> all;
    all.reserve(tuple.items.size());
    for (const Pickle::Id id : tuple.items) all.push_back(integer(pickle_[id]));
    return all;
  }

  // A reference to a storage is ("storage", class, key, device, length).
  std::string_view storage_key(const Value& storage) const { return item(pickle_[storage.head], 2).string; }

  const ElementType* storage_type(const Value& storage) const {
    const std::string_view name = torch_name(item(pickle_[storage.head], 1));
    return find_type(&ElementType::storage, name == "UntypedStorage" ? "ByteStorage" : name);
  }

  /// Leaves `tensor` without an element type unless it is a plain dense one.
  void decode(const Value& call, const Records& storages, StoredTensor& tensor) const {
    std::string_view function = torch_name(pickle_[call.head]);
    const Value* arguments = &pickle_[call.tail];
    if (function.starts_with("_rebuild_parameter") || function == "Parameter") {
      const Value& data = item(*arguments, 0);
      if (!is_tensor(data)) return;
      function = torch_name(pickle_[data.head]);
      arguments = &pickle_[data.tail];
    }
    if (function == "_rebuild_from_type_v2") {  // A subclass, or a tensor with attributes.
      function = torch_name(item(*arguments, 0));
      arguments = &item(*arguments, 2);
    }
    const bool untyped = function == "_rebuild_tensor_v3";
    if (!untyped && function != "_rebuild_tensor_v2" && function != "_rebuild_tensor") return;

    // The arguments are storage, offset, sizes, strides, requires_grad, hooks, then v3's dtype, then flags, which are
    // given only for a lazily negated or conjugated view.
    const Value& storage = item(*arguments, 0);
    check_intact(storage.kind == Kind::persistent, "a tensor has no storage");
    if (arguments->items.size() > (untyped ? 7U : 6U)) return;
    tensor.element = untyped ? find_type(&ElementType::python, torch_name(item(*arguments, 6))) : storage_type(storage);
    if (tensor.element == nullptr) return;
    tensor.sizes = integers(item(*arguments, 2));
    tensor.strides = integers(item(*arguments, 3));
    const auto data = storages.find(storage_key(storage));
    if (data == storages.end()) fail({"it is damaged: the data of ", tensor.name, " is missing"});
    tensor.locate(viewed_part(storage, data->second, *tensor.element), integer(item(*arguments, 1)));
  }

  /// Until PyTorch 0.4, a reference could end with (key, offset, length), for a storage that is part of another.
  std::string_view viewed_part(const Value& storage, std::string_view data, const ElementType& element) const {
    const Value& reference = pickle_[storage.head];
    if (reference.items.size() < 6 || item(reference, 5).kind != Kind::sequence) return data;
    const auto offset = static_cast<std::uint64_t>(integer(item(item(reference, 5), 1)));
    check_intact(offset <= data.size() / c10::elementSize(element.type), "a view lies outside its storage");
    return data.substr(offset * c10::elementSize(element.type));
  }

  Pickle pickle_;
};

/// The format before PyTorch 1.6 starts with a pickle of this number.
inline bool is_legacy_torch_file(std::string_view start) {
  constexpr std::string_view number = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  return start.starts_with('\x80') && start.substr(0, 32).find(number) != std::string_view::npos;
}

inline bool is_torch_file(std::string_view start) {
  return start.starts_with(zip_magic) || is_legacy_torch_file(start);
}

inline std::vector<StoredTensor> read_torch_file(std::string_view file) {
  if (is_legacy_torch_file(file)) {
    Cursor in(file);
    for (int i = 0; i < 3; ++i) const Pickle skipped(in);  // That number, a version and the machine's type sizes.
    const TorchPickle pickle(in);
    return pickle.tensors(pickle.trailing_storages(in));
  }

  Records records = unzip(file);
  if (records["byteorder"] == "big") fail({"it was saved on a big-endian machine"});
  if (records["data.pkl"].empty()) fail({"it is a zip archive, but not one written by torch.save"});
  Records storages;
  for (const auto& [name, contents] : records) {
    if (name.starts_with("data/")) storages[name.substr(5)] = contents;
  }
  Cursor in(records["data.pkl"]);
  return TorchPickle(in).tensors(storages);
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
