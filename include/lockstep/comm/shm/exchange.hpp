// The shared-memory protocol, on raw bytes.
//
// Every rank posts where its data lies, and all meet. Each then works on its own slice of everyone's data, and all meet
// again. Data that is not in a segment passes through the rank's staging area, one chunk between each two meetings.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "lockstep/comm/shm/barrier.hpp"
#include "lockstep/comm/shm/segment.hpp"
#include "lockstep/support/streaming.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

class Exchange {
 public:
  using Sum = void (*)(std::span<char* const>, std::span<char* const>, std::size_t, std::size_t);

  struct Request {
    std::uint64_t signature = 0;
    char* data = nullptr;
    std::size_t count = 0;
    std::size_t element_bytes = 1;
    const Segment* segment = nullptr;           // Where `data` lies, if it is shared.
    Sum sum = nullptr;                          // Without it, parts are gathered.
    std::span<const std::int64_t> bounds = {};  // Without them, all ranks get all sums.
  };

  /// Hears of whatever is not plain success. Any of these may throw; the first two must.
  struct Observer {
    virtual ~Observer() = default;
    virtual void mismatched() = 0;
    virtual void lost(int rank) = 0;
    virtual void waiting() = 0;
  };

  static constexpr std::size_t staging_bytes = std::size_t{256} * 1024;
  static std::size_t control_bytes(int ranks) { return sizeof(Barrier) + ranks * sizeof(Seat); }

  /// `control` is one zeroed segment that all ranks map. Each rank has marked its own number in it.
  Exchange(std::shared_ptr<Segment> control, int rank, int ranks, bool spin)
      : control_(std::move(control)), rank_(rank), ranks_(ranks), spin_(spin), chunks_(ranks) {}

  bool has_lost(int rank) const { return rank != rank_ && !control_->marked(rank); }

  void run(const Request& request, Observer& observer) {
    Seat& own = seat(rank_);
    own.signature = request.signature;
    own.address = request.segment ? request.segment->address() : Address{};
    own.offset = request.segment ? request.data - request.segment->data() : 0;

    std::size_t chunk = staging_bytes / request.element_bytes;
    std::size_t begin = 0;
    do {
      char* const data = request.data + begin * request.element_bytes;
      const std::size_t staged = request.segment ? 0 : std::min(chunk, request.count - begin) * request.element_bytes;
      if (staged > 0) std::memcpy(own.staging, data, staged);
      wait_for_all(observer);
      if (begin == 0 && check_seats(request, observer)) chunk = request.count;

      const std::size_t end = std::min(begin + chunk, request.count);
      for (int rank = 0; rank < ranks_; ++rank) chunks_[rank] = locate(rank, begin * request.element_bytes, request);
      work(request, begin, end);
      wait_for_all(observer);
      if (staged > 0) std::memcpy(data, own.staging, staged);
      begin = end;
    } while (begin < request.count);
  }

 private:
  struct alignas(64) Seat {
    std::uint64_t signature;
    Address address;  // Its id is 0 if the data is staged.
    std::size_t offset;
    alignas(64) char staging[staging_bytes];  // NOLINT(modernize-avoid-c-arrays)
  };

  Barrier& barrier() const { return *reinterpret_cast<Barrier*>(control_->data()); }
  Seat& seat(int rank) const { return reinterpret_cast<Seat*>(control_->data() + sizeof(Barrier))[rank]; }

  void wait_for_all(Observer& observer) {
    const std::uint32_t ticket = barrier().arrive(ranks_);
    if (spin_) barrier().spin(ticket);
    while (!barrier().passed(ticket)) {
      barrier().sleep(ticket);
      if (barrier().passed(ticket)) return;
      observer.waiting();
      for (int rank = 0; rank < ranks_; ++rank) {
        // A rank may pass and end between our two looks.
        if (has_lost(rank) && !barrier().passed(ticket)) observer.lost(rank);
      }
    }
  }

  /// Returns whether every rank's data is shared, so that one chunk will do.
  bool check_seats(const Request& request, Observer& observer) {
    bool shared = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (seat(rank).signature != request.signature) observer.mismatched();
      const Address& address = seat(rank).address;
      shared = shared && address.id != 0;
      if (rank != rank_ && address.id != 0) map_peer(rank, observer);
    }
    return shared;
  }

  void map_peer(int rank, Observer& observer) {
    const Address& address = seat(rank).address;
    std::unique_ptr<Segment>& mapped = peers_[key(rank)];
    if (mapped && mapped->address().id == address.id) return;
    try {
      mapped = std::make_unique<Segment>(address);
      mapped->close_descriptor();
    } catch (const Error&) {
      if (!control_->marked(rank)) observer.lost(rank);
      throw;
    }
  }

  std::int64_t key(int rank) const { return std::int64_t{seat(rank).address.descriptor} * ranks_ + rank; }

  char* locate(int rank, std::size_t skip, const Request& request) {
    if (seat(rank).address.id == 0) return seat(rank).staging;
    return (rank == rank_ ? request.data : peers_[key(rank)]->data() + seat(rank).offset) + skip;
  }

  void work(const Request& request, std::size_t begin, std::size_t end) {
    const auto bound = [&](int rank) { return std::clamp<std::size_t>(request.bounds[rank], begin, end) - begin; };
    if (request.bounds.empty()) {
      // Slices are whole cache lines, so that no two ranks write to one.
      const std::size_t slice = ((end - begin) / ranks_ / 32 + 1) * 32;
      request.sum(chunks_, chunks_, std::min(slice * rank_, end - begin), std::min(slice * (rank_ + 1), end - begin));
    } else if (request.sum) {
      request.sum(chunks_, {&chunks_[rank_], 1}, bound(rank_), bound(rank_ + 1));
    } else {
      for (int rank = 0; rank < ranks_; ++rank) {
        const std::size_t from = bound(rank) * request.element_bytes;
        const std::size_t to = bound(rank + 1) * request.element_bytes;
        if (rank != rank_) stream_into(chunks_[rank_] + from, chunks_[rank] + from, to - from);
      }
    }
  }

  std::shared_ptr<Segment> control_;
  int rank_;
  int ranks_;
  bool spin_;
  std::vector<char*> chunks_;                               // Each rank's current chunk, as we see it.
  std::map<std::int64_t, std::unique_ptr<Segment>> peers_;  // A reused descriptor replaces its stale mapping.
};

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
