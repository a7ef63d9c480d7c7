#include "store/reader.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "convert/kernels.h"
#include "runtime/overlap.h"

namespace h5feed {
namespace {

// Files that are kept open while the disk works on their prefetched ranges.
constexpr size_t kMostPrefetchedFiles = 8;
constexpr int64_t kStreamedCopy = 16 << 10;

// What has to be waited for in one file.
struct Waiting {
  std::shared_ptr<OpenFile> file;
  std::vector<Request> requests;
  Site site;
  size_t unfinished = 0;
};

// The reads in flight on a back end's queue.
class InFlight {
 public:
  InFlight(const Access& access, Wanted& wanted) : access_(access), wanted_(wanted) {}

  void add(Waiting given, OpenFile::MakeQueue make) {
    if (make != make_) {
      finish();
      queue_ = (make_ = make)();
    }
    while (open_files_ >= access_.store.most_open()) take_one();
    Waiting& waiting = files_.emplace_back(std::move(given));
    waiting.unfinished = waiting.requests.size(), open_files_ += !waiting.file->is_remote();
    for (const Request& request : waiting.requests) {
      Whole& whole = wholes_.emplace_back(Whole{waiting, request, request.size, {}});
      for (int64_t at = 0; at < request.size; at += kPiece) {
        const Piece& piece =
            pieces_.emplace_back(Piece{whole, at, std::min(request.size - at, kPiece)});
        const auto start = [&] {
          return queue_->start(*waiting.file, request.offset + at, piece.size,
                               request.target ? request.target + at : nullptr, pieces_.size() - 1);
        };
        while (!naming(request.site, start)) take_one();
        ++count_;
      }
    }
  }

  void finish() {
    while (count_ > 0) take_one();
    queue_ = nullptr, make_ = nullptr;
  }

 private:
  static constexpr int64_t kPiece = Queue::kLongestRead;

  struct Whole {
    Waiting& waiting;
    const Request& request;
    int64_t missing;
    Scratch memory;  // for one that comes in pieces, and has no target
  };
  struct Piece {
    Whole& whole;
    int64_t at, size;
  };

  void take_one() {
    const Queue::Arrival arrival = queue_->next();
    const Piece& piece = pieces_[arrival.tag];
    Whole& whole = piece.whole;
    const Request& request = whole.request;
    OpenFile& file = *whole.waiting.file;
    --count_;
    naming(request.site, [&] {
      if (arrival.error) std::rethrow_exception(arrival.error);
      const std::byte* bytes = arrival.bytes;
      if (!bytes || request.target || piece.size < request.size) {
        std::byte* const all = request.target ? request.target : whole.memory.reserve(request.size);
        if (!bytes) {
          file.read(request.offset + piece.at, piece.size, all + piece.at);
        } else if (bytes == all + piece.at) {  // the queue has put them in place
        } else if (request.target && piece.size >= kStreamedCopy) {
          stream(all + piece.at, bytes, size_t(piece.size));
        } else {
          std::memcpy(all + piece.at, bytes, size_t(piece.size));
        }
        bytes = all;
      }
      if ((whole.missing -= piece.size) > 0) return;
      wanted_.arrived(request, bytes, file);
      whole.memory = {};
      if (--whole.waiting.unfinished > 0) return;
      access_.store.check(file);
      open_files_ -= !file.is_remote(), whole.waiting.file = nullptr;
    });
  }

  const Access& access_;
  Wanted& wanted_;
  std::deque<Waiting> files_;
  std::deque<Whole> wholes_;
  std::deque<Piece> pieces_;
  size_t count_ = 0, open_files_ = 0;
  OpenFile::MakeQueue make_ = nullptr;
  std::unique_ptr<Queue> queue_;  // last, so that its reads end before their files are closed
};

// Without a queue, what is not cached is prefetched first and read afterwards, so that the disk has
// many requests in flight. If requests wait for long all the same, they are made on many threads,
// because hints do nothing on much cluster storage.
class Reader {
 public:
  Reader(const Access& access, Wanted& wanted)
      : access_(access), warmth_(access.warmth), wanted_(wanted) {}

  void read(size_t nth, const Site& site) {
    Waiting waiting{naming(site, [&] { return access_.store.acquire(site.file); }), {}, site};
    OpenFile& file = *waiting.file;
    const OpenFile::MakeQueue queue = file.queue(access_.direct);
    for (const Request& request : wanted_.requests(nth, file, !queue)) {
      if (naming(request.site,
                 [&] { return queue ? read_if_cached(file, request) : read_now(file, request); }))
        continue;
      if (!queue && !warmth_.latency.slow()) file.prefetch(request.offset, request.size);
      waiting.requests.push_back(request);
    }
    if (waiting.requests.empty()) return naming(site, [&] { access_.store.check(file); });
    if (queue) {
      if (!in_flight_) in_flight_ = std::make_unique<InFlight>(access_, wanted_);
      return in_flight_->add(std::move(waiting), queue);
    }
    prefetched_.push_back(std::move(waiting));
    if (prefetched_.size() == kMostPrefetchedFiles) read_prefetched();
  }

  void finish() {
    if (in_flight_) in_flight_->finish();
    read_prefetched();
  }

 private:
  void read_prefetched() {
    for (const Waiting& waiting : prefetched_) {
      const auto wait = [&](size_t i) {
        naming(waiting.requests[i].site, [&] { wait_for(*waiting.file, waiting.requests[i]); });
      };
      size_t done = 0;
      while (done < waiting.requests.size() && !warmth_.latency.slow()) wait(done++);
      overlap(waiting.requests.size() - done, warmth_.latency.depth(),
              [&](size_t i) { wait(done + i); });
      naming(waiting.site, [&] { access_.store.check(*waiting.file); });
    }
    prefetched_.clear();
  }

  // Calls `body` with the place to read a request to.
  template <class Body>
  static bool with_memory(const Request& request, Body body) {
    if (request.target) return body(request.target);
    thread_local Scratch kept;
    Scratch own;
    return body((request.size <= Queue::kLongestRead ? kept : own).reserve(request.size));
  }

  // Returns whether it took longer than a cached read would.
  bool wait_for(OpenFile& file, const Request& request) const {
    return with_memory(request, [&](std::byte* bytes) {
      const bool waited = file.read_timed(request.offset, request.size, bytes, warmth_);
      wanted_.arrived(request, bytes, file);
      return waited;
    });
  }

  bool read_if_cached(OpenFile& file, const Request& request) const {
    if (request.size && !file.is_cached(request.offset, request.size)) return false;
    return with_memory(request, [&](std::byte* bytes) {
      file.read(request.offset, request.size, bytes);
      wanted_.arrived(request, bytes, file);
      return true;
    });
  }

  bool read_now(OpenFile& file, const Request& request) {
    int64_t got = 0;
    const bool is_cached = with_memory(request, [&](std::byte* bytes) {
      if ((got = file.read_cached(request.offset, request.size, bytes)) != request.size)
        return false;
      warmth_.hit(request.ranges);
      wanted_.arrived(request, bytes, file);
      return true;
    });
    if (is_cached) return true;
    if (got >= 0) warmth_.miss();
    if (got >= 0 || uncached_ || warmth_.latency.slow()) return false;
    // The system cannot say what is cached, so the clock has to. One slow read may be the
    // scheduler's doing.
    const bool waited = wait_for(file, request);
    uncached_ = std::exchange(last_waited_, waited) && waited;
    uncached_ ? warmth_.miss() : warmth_.hit(request.ranges);
    return true;
  }

  const Access& access_;
  Warmth& warmth_;
  Wanted& wanted_;
  bool uncached_ = false, last_waited_ = false;
  std::vector<Waiting> prefetched_;
  std::unique_ptr<InFlight> in_flight_;
};

}  // namespace

void read_all(const Access& access, const std::vector<Site>& sites, Wanted& wanted) {
  Reader reader(access, wanted);
  size_t done = 0;
  for (; done < sites.size() && !access.slow(); ++done) reader.read(done, sites[done]);
  if (done < sites.size()) {  // even opening a file and checking it take long
    overlap(sites.size() - done, access.store.depth(access.warmth), [&](size_t i) {
      Reader own(access, wanted);
      own.read(done + i, sites[done + i]);
      own.finish();
    });
  }
  reader.finish();
}

void check_all(const Access& access, const std::vector<Site>& sites) {
  struct Nothing final : Wanted {
    std::vector<Request> requests(size_t, OpenFile&, bool) override { return {}; }
    void arrived(const Request&, const std::byte*, OpenFile&) override {}
  } nothing;
  read_all(access, sites, nothing);
}

void read_one(Store& store, Site site, int64_t offset, Bytes out) {
  naming(site, [&] {
    const auto file = store.acquire(site.file);
    file->read(offset, out.size, out.data);
    store.check(*file);
  });
}

void read_probing(OpenFile& file, int64_t offset, Bytes out, Warmth& warmth) {
  if (file.is_remote()) return file.read(offset, out.size, out.data);
  const int64_t cached = file.read_cached(offset, out.size, out.data);
  if (cached == out.size) return warmth.hit(1);
  const int64_t done = std::max<int64_t>(cached, 0);
  // Where the system cannot say what is cached, the clock has to.
  const bool waited = file.read_timed(offset + done, out.size - done, out.data + done, warmth);
  waited || cached >= 0 ? warmth.miss() : warmth.hit(1);
}

}  // namespace h5feed
