#include "store/chunks.h"

#include <optional>

#include "runtime/error.h"
#include "runtime/overlap.h"

namespace h5feed {
namespace {

constexpr int kUsesAhead = 8;

void load(const ChunkRead& chunk, Descriptor& file, Scratch& scratch, std::byte* out) {
  const int64_t address = chunk.key.address, size = chunk.stored_size;
  if (address + size > file.size()) {
    throw ReadError(Fault::truncated, "no data at byte " + std::to_string(address + size - 1));
  }
  std::byte* stored = chunk.filters->empty() ? out : scratch.reserve(size);
  file.read_probing(address, size, stored, *chunk.warmth);
  // Before decoding, so that a changed file is neither cached nor reported as damaged.
  file.check();
  if (stored == out) return;
  std::optional<CorePermit> permit;
  if (chunk.slow()) permit.emplace();
  decode(*chunk.filters, chunk.word, {stored, size}, {out, chunk.key.size});
}

// Runs `body`, and has any error say that it concerns this chunk.
template <class Body>
void naming(const ChunkRead& chunk, Body body) {
  try {
    body();
  } catch (ReadError& error) {
    error.site = {chunk.file, chunk.array, chunk.table, chunk.number};
    throw;
  }
}

void deliver(const ChunkRead& chunk, Descriptor& file, Scratch& scratch) {
  naming(chunk, [&] {
    const auto decoded = ChunkCache::instance().get(
        chunk.key, [&](Scratch& out) { load(chunk, file, scratch, out.reserve(chunk.key.size)); });
    const Range *ahead = chunk.uses.data(), *const last = ahead + chunk.uses.size();
    for (const Range& use : chunk.uses) {
      for (; ahead < last && ahead - &use < kUsesAhead; ++ahead) {
        __builtin_prefetch(decoded->data() + ahead->offset);
      }
      use.box->copy(decoded->data() + use.offset, use.dst, use.scale, use.size);
    }
  });
}

// All the chunks are in one file.
void read_file(const ChunkRead* const begin, const ChunkRead* end) {
  ChunkCache& cache = ChunkCache::instance();
  std::shared_ptr<Descriptor> file;
  naming(*begin, [&] { file = begin->files->acquire(begin->file); });
  const Latency& latency = begin->warmth->latency;
  if (begin->warmth->cold() && !latency.slow()) {
    for (const ChunkRead* each = begin; each < end; ++each) {
      if (!cache.contains(each->key)) file->prefetch(each->key.address, each->stored_size);
    }
  }
  Scratch scratch;
  std::vector<const ChunkRead*> late;
  for (const ChunkRead* each = begin; each < end; ++each) {
    const bool waits = each->warmth->latency.slow() && !cache.contains(each->key);
    waits ? late.push_back(each) : deliver(*each, *file, scratch);
  }
  overlap(late.size(), late.empty() ? 0 : late[0]->warmth->latency.depth(), [&](size_t i) {
    Scratch own;
    deliver(*late[i], *file, own);
  });
  naming(end[-1], [&] { begin->files->check(*file); });
}

}  // namespace

void read_chunks(const ChunkRead* begin, const ChunkRead* end) {
  std::vector<std::pair<const ChunkRead*, const ChunkRead*>> late;
  for (const ChunkRead* stop = begin; begin < end; begin = stop) {
    while (stop < end && stop->key.files == begin->key.files && stop->file == begin->file) ++stop;
    begin->slow() ? late.push_back({begin, stop}) : read_file(begin, stop);
  }
  if (late.empty()) return;
  const ChunkRead& first = *late[0].first;
  overlap(late.size(), first.files->depth(*first.warmth),
          [&](size_t i) { read_file(late[i].first, late[i].second); });
}

}  // namespace h5feed
