// The store in a file, and what a job does with its store at its start and end.
#include "lockstep/launch/rendezvous.hpp"

#include "lockstep/comm/job.hpp"
#include "support.hpp"

namespace rendezvous {

using ls::detail::AppendOnlyStore;

auto store_in(const std::filesystem::path& path) {
  return c10::make_intrusive<AppendOnlyStore>(
      ls::detail::Descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR)));
}

auto own_store() { return c10::make_intrusive<AppendOnlyStore>(ls::detail::anonymous_file()); }

struct NotesAbandon final : ls::detail::Transport {
  explicit NotesAbandon(bool& abandoned) : abandoned(abandoned) {}
  std::unique_ptr<ls::detail::Pending> submit(const ls::detail::Collective&) override { return nullptr; }
  bool overlaps() const override { return false; }
  void abandon() noexcept override { abandoned = true; }
  bool& abandoned;
};

}  // namespace rendezvous

TEST_CASE("the store orders the changes of all processes, whatever their bytes") {
  const SharedFolder folder;
  const auto store = rendezvous::store_in(folder.path / "store");
  std::string bytes;
  for (int i = 0; i < 9000; ++i) bytes += static_cast<char>(i * 7);
  store->set("rank;\n%" + std::to_string(rank()), bytes);
  const std::string first = store->compareSet("first", "", std::to_string(rank()));
  std::int64_t tickets = 0;
  for (int i = 0; i < 100; ++i) tickets += store->add("tickets", 1);

  const int size = world().size();
  CHECK(world().sum(tickets) == 100 * size * (100 * size + 1) / 2);
  CHECK(world().gather(first) == std::vector(size, first));
  CHECK(store->get_to_str("rank;\n%" + std::to_string((rank() + 1) % size)) == bytes);
  CHECK_FALSE(store->check({"first", "missing"}));
  CHECK_ERROR(store->wait({"missing"}, std::chrono::milliseconds(5)), "timed out waiting for missing");
}

TEST_CASE("the store passes over a record that was cut short at any byte") {
  const auto store = rendezvous::own_store();
  const std::string record = "\n3:set3:key5:wrong0:;";
  for (std::size_t length = 1; length < record.size(); ++length) {
    store->set("key", std::to_string(length));
    REQUIRE(::write(store->descriptor(), record.data(), length) > 0);
    CHECK(store->get_to_str("key") == std::to_string(length));
    store->set("other", "");
    CHECK(store->get_to_str("key") == std::to_string(length));
  }
  REQUIRE(::write(store->descriptor(), record.data(), record.size()) > 0);
  CHECK(store->get_to_str("key") == "wrong");
}

TEST_CASE("the rendezvous removes NCCL's signal of an earlier attempt's error") {
  const ls::detail::OpenStore open{rendezvous::own_store()};
  open.store->set("exception_dump", "0");
  const ls::detail::Placement place;
  CHECK(ls::detail::Rendezvous(open, place, 10).run({.machine = "here"}).ranks.at(0).machine == "here");
  CHECK_FALSE(open.store->check({"exception_dump"}));
}

TEST_CASE("NCCL is kept on loopback within one machine, unless the user has chosen an interface") {
  const auto interface = [](const char* other_machine, const char* chosen) {
    chosen ? ::setenv("NCCL_SOCKET_IFNAME", chosen, 1) : ::unsetenv("NCCL_SOCKET_IFNAME");
    ls::detail::Job({.size = 2, .machines = {"here", other_machine}}).use({"nccl"});
    return ls::detail::Environment().get("NCCL_SOCKET_IFNAME");
  };
  CHECK(interface("here", "eth1") == "eth1");
  CHECK(interface("there", nullptr).empty());
  CHECK(interface("here", nullptr) == "lo");
}

TEST_CASE("a rank that ends well aborts NCCL if a peer has failed, and only then") {
  for (const bool leaves : {false, true}) {
    for (const bool peer_failed : {false, true}) {
      bool abandoned = false;
      {
        ls::detail::Job job({.size = 2, .store = rendezvous::own_store()});
        job.use({"nccl"});
        job.adopt(std::make_unique<rendezvous::NotesAbandon>(abandoned));
        job.monitor().post("gone/1", "yes");
        if (peer_failed) job.monitor().post("failure", "rank 1 failed: the export broke");
        if (leaves) job.leave();
      }
      CHECK(abandoned == peer_failed);
    }
  }
}
