// A c10d store in a file, for the ranks of one machine.
//
// c10d's own FileStore takes a lock, and never gets past half a record. This one only appends, with one write for each
// record, so a rank that is stopped or killed at any moment holds up nobody. Every process replays the same records in
// the same order, and so finds the same values. A record is
//
//   newline, escape(pack_strings({operation, key, value, expected})), semicolon
//
// and one that was cut short lacks its semicolon.
#pragma once

#include <sys/resource.h>

#include <csignal>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "lockstep/support/clock.hpp"
#include "lockstep/support/file.hpp"
#include "lockstep/support/text.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class AppendOnlyStore final : public c10d::Store {
 public:
  using Bytes = std::vector<std::uint8_t>;
  using Store::compareSet;
  using Store::set;

  /// Each store needs a file that was opened for it alone.
  explicit AppendOnlyStore(Descriptor file) : file_(std::move(file)) {
    if (::fcntl(file_.get(), F_SETFL, O_APPEND) != 0) fail({"cannot open the job's store: ", last_system_error()});
  }

  int descriptor() const { return file_.get(); }

  c10::intrusive_ptr<Store> clone() override { return c10::intrusive_ptr<Store>::reclaim_copy(this); }

  void set(const std::string& key, const Bytes& value) override { change({"set", key, as_text(value), ""}); }

  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return as_bytes(change({"swap", key, as_text(desired), as_text(expected)}).value_or(as_text(expected)));
  }

  std::int64_t add(const std::string& key, std::int64_t value) override {
    return parse_number<std::int64_t>(change({"add", key, text({value}), ""}).value_or("")).value_or(0);
  }

  bool deleteKey(const std::string& key) override {
    const bool present = check({key});
    if (present) change({"delete", key, "", ""});
    return present;
  }

  Bytes get(const std::string& key) override {
    wait({key});
    const std::lock_guard lock(mutex_);
    return as_bytes(values_.at(key));
  }

  bool check(const Strings& keys) override {
    const std::lock_guard lock(mutex_);
    const off_t end = ::lseek(file_.get(), 0, SEEK_END);
    replay(end);
    for (const std::string& key : keys) {
      if (values_.contains(key)) continue;
      refuse_if_full(end);  // The key can never come.
      return false;
    }
    return true;
  }

  std::int64_t getNumKeys() override {
    const std::lock_guard lock(mutex_);
    replay(::lseek(file_.get(), 0, SEEK_END));
    return std::ssize(values_);
  }

  void wait(const Strings& keys) override { wait(keys, timeout_); }

  void wait(const Strings& keys, const std::chrono::milliseconds& timeout) override {
    for (Stopwatch waited; !check(keys); waited.pause()) {
      if (timeout != kNoTimeout && milliseconds(waited.seconds()) > timeout)
        fail({"timed out waiting for ", keys.front(), " in the job's store"});
    }
  }

 private:
  static std::string as_text(const Bytes& bytes) { return {bytes.begin(), bytes.end()}; }
  static Bytes as_bytes(const std::string& words) { return {words.begin(), words.end()}; }

  /// A newline, a semicolon or a percent sign becomes a percent sign and the character after it in ASCII.
  static std::string escape(std::string_view plain) {
    std::string escaped;
    for (const char byte : plain) {
      const bool special = byte == '\n' || byte == ';' || byte == '%';
      if (special) escaped += '%';
      escaped += special ? static_cast<char>(byte + 1) : byte;
    }
    return escaped;
  }

  static std::string unescape(std::string_view escaped) {
    std::string plain;
    for (std::size_t i = 0; i < escaped.size(); ++i) {
      const bool special = escaped[i] == '%' && i + 1 < escaped.size();
      plain += special ? static_cast<char>(escaped[++i] - 1) : escaped[i];
    }
    return plain;
  }

  static void refuse_if_full(off_t size) {
    rlimit limit{};
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(size) >= limit.rlim_cur)
      fail({"the job's store is full: the limit on file size (ulimit -f) is ", limit.rlim_cur, " bytes"});
  }

  /// Returns the key's value just after this change.
  std::optional<std::string> change(const Strings& fields) {
    const std::lock_guard lock(mutex_);
    append_record(text({"\n", escape(pack_strings(fields)), ";"}));
    replay(::lseek(file_.get(), 0, SEEK_CUR));
    const auto found = values_.find(fields[1]);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }

  void append_record(const std::string& record) {
    // A write past the limit on file size raises a signal, which would end the process without a message.
    sigset_t too_large;
    sigset_t previous;
    ::sigemptyset(&too_large);
    ::sigaddset(&too_large, SIGXFSZ);
    ::pthread_sigmask(SIG_BLOCK, &too_large, &previous);
    const ssize_t written = ::write(file_.get(), record.data(), record.size());
    const std::string problem = written < 0 ? last_system_error() : "its file system is full";
    const timespec at_once{};
    if (written < 0) ::sigtimedwait(&too_large, nullptr, &at_once);
    ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    if (written == std::ssize(record)) return;
    refuse_if_full(::lseek(file_.get(), 0, SEEK_END));
    fail({"cannot write to the job's store: ", problem});
  }

  /// Applies the whole records before `end`.
  void replay(off_t end) {
    if (end <= replayed_) return;
    std::string fresh(static_cast<std::size_t>(end - replayed_), '\0');
    if (::pread(file_.get(), fresh.data(), fresh.size(), replayed_) != std::ssize(fresh))
      fail({"cannot read the job's store: ", last_system_error()});
    for (std::string_view rest = fresh; rest.find(';') != std::string_view::npos;) {
      const std::string_view records = take_until(rest, ';');  // All but the last were cut short.
      replayed_ += std::ssize(records) + 1;
      const Strings fields = unpack_strings(unescape(records.substr(records.rfind('\n') + 1)));
      if (fields.size() == 4) apply(fields[0], fields[1], fields[2], fields[3]);
    }
  }

  void apply(const std::string& operation, const std::string& key, const std::string& value,
             const std::string& expected) {
    const auto found = values_.find(key);
    const std::string current = found == values_.end() ? "" : found->second;
    const auto number = [](const std::string& digits) { return parse_number<std::int64_t>(digits).value_or(0); };
    if (operation == "set" || (operation == "swap" && current == expected)) values_[key] = value;
    if (operation == "add") values_[key] = text({number(current) + number(value)});
    if (operation == "delete") values_.erase(key);
  }

  Descriptor file_;
  std::mutex mutex_;  // NCCL's threads use the store too.
  off_t replayed_ = 0;
  std::map<std::string, std::string> values_;
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
