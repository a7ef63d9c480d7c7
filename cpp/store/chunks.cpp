#include "store/chunks.h"

#include <algorithm>
#include <optional>

#include "runtime/overlap.h"

namespace h5feed {
namespace {

constexpr int kUsesAhead = 8;

void require_within(const ChunkRead& chunk, const OpenFile& file) {
  const int64_t end = chunk.key.address + chunk.stored_size;
  if (end > file.size())
    throw ReadError(Fault::truncated, "no data at byte " + std::to_string(end - 1));
}

void decode_into(const ChunkRead& chunk, const std::byte* stored, const OpenFile& file,
                 Scratch& out) {
  // Before decoding, so that a changed file is neither cached nor reported as damaged.
  file.check();
  std::byte* const decoded = out.reserve(chunk.key.size);
  if (chunk.filters->empty()) return void(std::copy_n(stored, chunk.key.size, decoded));
  std::optional<CorePermit> permit;
  if (chunk.access().waits()) permit.emplace();
  decode(*chunk.filters, chunk.word, {const_cast<std::byte*>(stored), chunk.stored_size},
         {decoded, chunk.key.size});
}

void deliver(const ChunkRead& chunk, const Scratch& decoded) {
  const Range *ahead = chunk.uses.data(), *const last = ahead + chunk.uses.size();
  for (const Range& use : chunk.uses) {
    for (; ahead < last && ahead - &use < kUsesAhead; ++ahead)
      __builtin_prefetch(decoded.data() + ahead->offset);
    use.box->copy(decoded.data() + use.offset, use.dst, use.scale, use.size);
  }
}

// Adds a later chunk to a request to a server, if it is near.
bool join(Request& request, const Request& next) {
  const int64_t start = next.offset - request.offset,
                size = std::max(request.size, start + next.size);
  if (start - request.size > kRemoteGap || size > Queue::kLongestRead / 4) return false;
  request.size = size, ++request.ranges;
  return true;
}

// The chunks of one store. It asks only for those that are not cached, and that no other thread is
// loading.
class WantedChunks final : public Wanted {
 public:
  WantedChunks(const ChunkRead* begin, const ChunkRead* end)
      : first_(begin), states_(size_t(end - begin), State::delivered) {
    for (const ChunkRead* each = begin; each < end; ++each) {
      if (each == begin || each->file != each[-1].file)
        borders_.push_back(each), sites_.push_back(each->site());
    }
    borders_.push_back(end);
    claimed_.resize(sites_.size());
  }

  ~WantedChunks() override {
    for (size_t i = 0; i < states_.size(); ++i) {
      if (states_[i] == State::claimed) cache_.release(first_[i].key);
    }
  }

  void read() {
    read_all(first_->access(), sites_, *this);
    // Only now, with no claim left, can it wait for another thread without risking a deadlock.
    for (size_t i = 0; i < states_.size(); ++i) {
      if (states_[i] == State::elsewhere) naming(first_[i].site(), [&] { wait_for(first_[i]); });
    }
  }

  std::vector<Request> requests(size_t nth, OpenFile& file, bool) override {
    std::vector<const ChunkRead*>& claimed = claimed_[nth];
    for (const ChunkRead* each = borders_[nth]; each < borders_[nth + 1]; ++each) {
      bool is_ours = false;
      if (const ChunkCache::Chunk decoded = cache_.find_or_claim(each->key, is_ours)) {
        deliver(*each, *decoded);
        continue;
      }
      states_[size_t(each - first_)] = is_ours ? State::claimed : State::elsewhere;
      if (!is_ours) continue;
      naming(each->site(), [&] { require_within(*each, file); });
      claimed.push_back(each);
    }
    if (file.is_remote()) {
      std::sort(claimed.begin(), claimed.end(), [](const ChunkRead* a, const ChunkRead* b) {
        return a->key.address < b->key.address;
      });
    }
    std::vector<Request> found;
    for (const ChunkRead* const& each : claimed) {
      const Request own{each->key.address, each->stored_size, each->site(), nullptr, &each};
      if (found.empty() || !file.is_remote() || !join(found.back(), own)) found.push_back(own);
    }
    return found;
  }

  void arrived(const Request& request, const std::byte* bytes, OpenFile& file) override {
    for (int64_t i = 0; i < request.ranges; ++i) {
      const ChunkRead& chunk = *static_cast<const ChunkRead* const*>(request.first)[i];
      const std::byte* const stored = bytes + (chunk.key.address - request.offset);
      const auto load = [&](Scratch& out) { decode_into(chunk, stored, file, out); };
      states_[size_t(&chunk - first_)] = State::delivered;
      naming(chunk.site(), [&] { deliver(chunk, *cache_.fill(chunk.key, load)); });
    }
  }

 private:
  enum class State : uint8_t { delivered, claimed, elsewhere };

  void wait_for(const ChunkRead& chunk) {
    const auto load =
        [&](Scratch& out) {  // the other thread has failed, or the chunk is gone again
          const auto file = chunk.files->acquire(chunk.file);
          require_within(chunk, *file);
          Scratch stored;
          file->read(chunk.key.address, chunk.stored_size, stored.reserve(chunk.stored_size));
          decode_into(chunk, stored.data(), *file, out);
        };
    deliver(chunk, *cache_.get(chunk.key, load));
  }

  ChunkCache& cache_ = ChunkCache::instance();
  const ChunkRead* const first_;
  std::vector<State> states_;
  std::vector<const ChunkRead*> borders_;
  std::vector<std::vector<const ChunkRead*>> claimed_;  // for each file
  std::vector<Site> sites_;
};

}  // namespace

void read_chunks(const ChunkRead* begin, const ChunkRead* end) {
  for (const ChunkRead* stop = begin; begin < end; begin = stop) {
    while (stop < end && stop->files == begin->files) ++stop;
    WantedChunks(begin, stop).read();
  }
}

}  // namespace h5feed
