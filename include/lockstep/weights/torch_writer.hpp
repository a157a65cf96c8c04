// Writes a state dict as torch.save would. LibTorch's pickle_save tags its dictionaries, which torch.load refuses.
#pragma once

#include <c10/util/strides.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "lockstep/compat/zip_writer.hpp"
#include "lockstep/parameters/model.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/tensors.hpp"
#include "lockstep/support/text.hpp"
#include "lockstep/weights/pickle.hpp"
#include "lockstep/weights/stored.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail::weights {

/// The pickle of a dictionary of contiguous tensors.
class StateDictPickler {
 public:
  StateDictPickler() {
    put(Opcode::proto, 2, 1);
    put(Opcode::empty_dict);
  }

  void add(const std::string& name, const at::Tensor& tensor, std::size_t storage_key) {
    const ElementType& element = *find_type(tensor.scalar_type());
    const bool untyped = element.storage.empty();
    string(name);
    global("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
    put(Opcode::mark);

    put(Opcode::mark);
    string("storage");
    global(untyped ? "torch.storage" : "torch", untyped ? "UntypedStorage" : element.storage);
    string(text({storage_key}));
    string("cpu");
    integer(tensor.numel() * (untyped ? tensor.element_size() : 1));
    put(Opcode::tuple);
    put(Opcode::binpersid);

    integer(0);  // The offset.
    integers(tensor.sizes());
    integers(c10::contiguous_strides(tensor.sizes()));
    put(Opcode::newfalse);                 // requires_grad
    global("collections", "OrderedDict");  // No hooks.
    put(Opcode::empty_tuple);
    put(Opcode::reduce);
    if (untyped) global("torch", element.python);

    put(Opcode::tuple);
    put(Opcode::reduce);
    put(Opcode::setitem);
  }

  std::string finish() const { return bytes_ + static_cast<char>(Opcode::stop); }

 private:
  void put(Opcode opcode, std::uint64_t argument = 0, std::size_t width = 0) {
    bytes_ += static_cast<char>(opcode);
    bytes_.append(reinterpret_cast<const char*>(&argument), width);
  }

  void string(std::string_view words) {
    put(Opcode::binunicode, words.size(), 4);
    bytes_ += words;
  }

  void global(std::string_view module, std::string_view name) {
    put(Opcode::global);
    bytes_ += text({module, "\n", name, "\n"});
  }

  void integer(std::int64_t number) {
    put(Opcode::long1, sizeof number, 1);
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void integers(at::IntArrayRef numbers) {
    put(Opcode::mark);
    for (const std::int64_t number : numbers) integer(number);
    put(Opcode::tuple);
  }

  std::string bytes_;
};

/// The tensors are dense and of known types.
inline void write_torch_file(const NamedTensors& model, File& file) {
  StateDictPickler pickler;
  std::map<std::uintptr_t, std::size_t> keys;  // A tied tensor is written once.
  Tensors storages;
  for (const auto& [name, tensor] : model) {
    const auto identity = reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl());
    const auto [key, is_new] = keys.try_emplace(identity, storages.size());
    if (is_new) storages.push_back(tensor.detach());
    pickler.add(name, tensor, key->second);
  }
  const auto write = [&](std::string_view bytes) { file.write(bytes); };
  write_zip(write, [&](AddRecord add) {
    add("data.pkl", pickler.finish());
    for (std::size_t key = 0; key < storages.size(); ++key) add(text({"data/", key}), bytes_of(on_host(storages[key])));
  });
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail::weights
